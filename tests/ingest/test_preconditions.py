import sys

from tests.support.processes import run


def test_importing_on_windows_says_what_is_needed():
    script = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import ingest"
    last = run(sys.executable, "-c", script, status=1).stderr.splitlines()[-1]
    assert last == "ImportError: ingest needs Linux, and this is win32; on Windows, use WSL 2"
