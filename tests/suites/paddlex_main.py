"""PaddleX's main.py, with its plug-ins in the folder that PLUG_INS names."""

import os

os.environ["PADDLE_PDX_EAGER_INIT"] = "False"

from paddlex import repo_apis, repo_manager
from paddlex.engine import Engine

repo_manager.set_parent_dirs(os.environ["PLUG_INS"], repo_apis)
repo_manager.initialize()
Engine().run()
