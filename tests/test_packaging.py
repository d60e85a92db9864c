import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_folder_of_the_source_is_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".json")
    }
    assert found == set(settings["packages"])
