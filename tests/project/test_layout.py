"""The rules that keep the tree readable."""

import ast
import re
from collections import Counter, defaultdict

from tests.support.processes import REPOSITORY

SOURCE = "actors", "ingest", "jobs"
TYPE_NAME = re.compile(r"[A-Z][a-z]\w*")


def files_in(*roots):
    found = (file for root in roots for file in (REPOSITORY / root).rglob("*"))
    return [file for file in found if file.suffix in (".py", ".c", ".h")]


def test_no_folder_holds_more_than_20_files():
    counts = Counter(file.parent for file in files_in(*SOURCE, "benchmarks", "examples", "tests"))
    assert len(counts) > 50 and not {folder: n for folder, n in counts.items() if n > 20}


def test_a_public_type_name_has_one_meaning():
    meanings = defaultdict(dict)
    for file in (file for file in files_in(*SOURCE) if file.suffix == ".py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef):
                meanings[node.name][file] = file
            elif isinstance(node, ast.Assign):  # the same alias may stand in several files
                meanings[ast.unparse(node.targets[0])][ast.unparse(node.value)] = file
    names = [*filter(TYPE_NAME.fullmatch, meanings)]
    assert "Loader" in names and not {n: meanings[n] for n in names if len(meanings[n]) > 1}
