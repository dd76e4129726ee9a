"""Loads the recipe that a flag names as `FILE.py:NAME` or `MODULE:NAME`."""

import inspect
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle

import ingest
from actors.user_code.calls import failure
from actors.user_code.modules import users_files


def import_recipe(recipe: str) -> ingest.Recipe:
    """Runs a file or imports a module of the user's, and returns a recipe from it.

    Args:
        recipe: `FILE.py:NAME` or `MODULE:NAME`. NAME is a `Recipe`, its steps, or a function
            without arguments that gives either.

    Raises:
        ConfigError: The code fails, or has no such recipe.
    """
    where, _, name = recipe.rpartition(":")
    is_file, before = where.endswith(".py"), users_files()
    if is_file and not os.path.isfile(where):
        raise ingest.ConfigError(f"there is no file {where}")
    sys.path.insert(0, folder := str(Path(where).absolute().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(where) if is_file else vars(import_module(where))
        found: Any = names.get(name)
        found = found() if _makes_one(found) else found
    except (Exception, SystemExit) as error:
        raise ingest.ConfigError(str(failure(where, error))) from None
    finally:
        sys.path.remove(folder)
    # Workers do not have that folder on their path, so the user's modules travel whole.
    for module in users_files().keys() - before.keys():
        cloudpickle.register_pickle_by_value(sys.modules[module])
    if found is None:
        recipes = [n for n, value in names.items() if isinstance(value, ingest.Recipe)]
        hint = f"; it has {', '.join(recipes)}" if recipes else ""
        raise ingest.ConfigError(f"{where} has no recipe {name!r}{hint}")
    return found if isinstance(found, ingest.Recipe) else ingest.Recipe(found)


def _makes_one(value: Any) -> bool:
    if not inspect.isfunction(value):
        return False
    return all(p.default is not p.empty for p in inspect.signature(value).parameters.values())
