"""torch.distributed.checkpoint in a process of its own: reads shapes, then one command a line."""

import json
import sys
import warnings

import torch
import torch.distributed.checkpoint as dcp

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # It warns that no process group was started.
    state = {str(index): torch.rand(shape) for index, shape in enumerate(json.loads(input()))}
    print("ready", flush=True)
    for line in sys.stdin:
        command, folder = json.loads(line)
        (dcp.save if command == "save" else dcp.load)(state, checkpoint_id=folder)  # It syncs.
        print("done", flush=True)
