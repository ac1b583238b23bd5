"""Run an example and log the rows that its model trains on: `LOGS FATAL_STEP SCRIPT ARGUMENTS...`.

Each rank writes a line for each step, and is killed in step FATAL_STEP unless that is 0.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from torchrun import meeting_place

_, logs, fatal_step, *sys.argv = sys.argv
log, steps = Path(logs) / f"{os.environ['RANK']}.jsonl", 0
init_process_group = dist.init_process_group


def watch(module, inputs):
    global steps
    if type(module).__name__ == "LanguageModel":
        with log.open("a") as file:
            print(json.dumps(torch.cat(inputs, dim=1).tolist()), file=file)
        if (steps := steps + 1) == int(fatal_step):
            os.kill(os.getpid(), signal.SIGKILL)


torch.nn.modules.module.register_module_forward_pre_hook(watch)
with patch.object(dist, "init_process_group", lambda backend: init_process_group(backend, **meeting_place())):
    runpy.run_path(sys.argv[0], run_name="__main__")
