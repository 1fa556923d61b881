"""What newer versions of PaddleOCR add: an EMA and a schedule of the weight decay.

The classes have the attributes and methods of PaddleOCR's, and `EDITS` puts them where it does.
"""

import copy

import paddle


class Average:
    def __init__(self, model):
        self.decay, self.step = 0.8, 0
        self.state_dict = {key: paddle.zeros_like(v) for key, v in model.state_dict().items()}

    def update(self, model):
        self.step += 1
        for key, value in model.state_dict().items():
            mixed = self.decay * self.state_dict[key] + (1 - self.decay) * value
            self.state_dict[key] = mixed.detach()

    def apply(self):
        return {key: value / (1 - self.decay**self.step) for key, value in self.state_dict.items()}


class DecaySchedule:
    def __init__(self, optimizer):
        self.optimizer, self._step = optimizer, 0
        optimizer.regularization = paddle.regularizer.L2Decay(0.5)

    def step(self):
        self._step += 1
        self.optimizer.regularization._coeff = 0.5 / (1 + self._step)


def save_averaged(save_model, ema, model, *args, **kwargs):
    trained = copy.deepcopy(model.state_dict())
    model.set_state_dict(ema.apply())
    save_model(model, *args, ema=ema, train_state=trained, **kwargs)
    model.set_state_dict(trained)


IMPORT = "import paddle\n", "import paddle\nfrom ocr_average import *\n"
WEIGHTS = '        paddle.save(model.state_dict(), model_prefix + ".pdparams")\n'
EDITS = {
    "tools/train.py": [
        IMPORT,
        ("amp_dtype,\n    )", "amp_dtype, DecaySchedule(optimizer), Average(model)\n    )"),
    ],
    "tools/program.py": [
        IMPORT,
        ("):\n    cal_metric", "wd_scheduler=None, ema=None):\n    cal_metric"),
        (".clear_grad()\n", ".clear_grad(); ema.update(model); wd_scheduler.step()\n"),
        (" save_model(\n", " save_averaged(save_model, ema,\n"),
    ],
    "ppocr/utils/save_load.py": [
        ('prefix="ppocr",\n', 'prefix="ppocr", ema=None, train_state=None,\n'),
        (
            WEIGHTS,
            WEIGHTS + "        state = dict(train_state=train_state, ema_state=ema.state_dict)\n"
            '        paddle.save(state | {"step": ema.step}, model_prefix + ".pdema")\n',
        ),
    ],
}
