"""Build scit from settings.ini, with the experiment notebooks and data/ inside the wheel."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(interpolation=None)
parser.read_string(Path("settings.ini").read_text(encoding="utf-8"))
settings = parser["scit"]

DATA = ["*.yaml", "addition/*", "grids/*", "models/*/*", "pages/*", "papers/*", "recipes/*"]

setup(
    description=settings["description"],
    install_requires=settings["requirements"].strip().splitlines(),
    extras_require={"dev": settings["dev_requirements"].strip().splitlines()},
    packages=[*find_packages(include=["scit", "scit.*"]), "scit.experiments", "scit.data"],
    package_dir={"scit": "scit", "scit.experiments": "nbs/experiments", "scit.data": "data"},
    package_data={"scit": ["py.typed"], "scit.experiments": ["*.ipynb"], "scit.data": DATA},
    include_package_data=False,
)
