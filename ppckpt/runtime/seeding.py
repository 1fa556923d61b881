"""Seeds Paddle's generators."""

import paddle


def seed_paddle(seed: int) -> None:
    paddle.seed(seed)
