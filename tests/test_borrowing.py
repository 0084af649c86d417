"""`make setup USE=PYTHON`. The browser's side of it is in site/test_jupyterlab.py."""

import subprocess
import sys
import venv

from sample_course import write_files

PACKAGES = f"lib/python3.{sys.version_info.minor}/site-packages"
EXTENSION = "share/jupyter/labextensions/@a/b/package.json"


def test_commands_and_extensions_are_borrowed_in_the_order_of_modules_and_settings_are_not(project, tmp_path):
    own = tmp_path / "a folder/.venv"
    venv.create(own, symlinks=True)
    user = write_files(tmp_path / ".local", {EXTENSION: "user's", f"{PACKAGES}/a.py": ""})
    lender = {
        EXTENSION: "lender's",
        "share/jupyter/lab/static/index.html": "lender's",
        "share/jupyter/lab/themes/old.css": "",
        "etc/jupyter/jupyter_server_config.d/terminals.json": "{}",
        "etc/jupyter/jupyter_server_config.py": "c.ServerApp.token = ''",
        "share/jupyter/kernels/python3/kernel.json": "{}",
        "bin/program": "not Python",
        f"{PACKAGES}/tool.py": "import sys\ndef main():\n    print(sys.prefix, *sys.argv[1:])",
        f"{PACKAGES}/tool-1.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main",
        f"{PACKAGES}/tool-1.dist-info/RECORD": "../../../bin/program,,\n../../../bin/tool,,",
    }
    prefix = write_files(tmp_path / "lender", lender)
    borrowed = f"{user / PACKAGES}\n{prefix / PACKAGES}"
    write_files(own, {f"{PACKAGES}/borrowed.pth": borrowed, "share/jupyter/lab/static/index.html": "own"})
    borrow = [own / "bin/python", project / "scripts/borrow_files.py"]
    subprocess.run(borrow, check=True)
    (prefix / "share/jupyter/lab/themes/old.css").unlink()
    write_files(prefix, {"etc/jupyter/jupyter_server_config.d/terminals.json": "upgraded"})
    subprocess.run(borrow, check=True)

    files = [path for top in ("etc", "share") for path in (own / top).rglob("*") if not path.is_dir()]
    assert {path.name: path.read_text() for path in files} == {
        "package.json": "user's",
        "index.html": "own",
        "terminals.json": "upgraded",
    }
    assert subprocess.check_output([own / "bin/tool", "a b"], text=True) == f"{own} a b\n"
    assert (own / "bin/program").read_text() == "not Python"
