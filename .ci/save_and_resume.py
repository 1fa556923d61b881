"""Run twice beside an installed wheel: the first run saves, and the second (`again`) resumes."""

import sys

import numpy as np
import paddle

import ppckpt

assert "site-packages" in ppckpt.__file__, ppckpt.__file__
model = paddle.nn.Linear(2, 2)
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
progress = ppckpt.init_model({"save_model_dir": "run", "auto_resume": True}, model, optimizer)
if sys.argv[1:] == ["again"]:
    assert progress == {"start_epoch": 2, "global_step": 1}, progress
    assert np.array_equal(model.weight.numpy(), np.load("expected.npy"))
    print("The installed wheel saved and resumed.")
else:
    model(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    ppckpt.save_model(model, optimizer, "run", epoch=1, global_step=1)
    np.save("expected.npy", model.weight.numpy())
