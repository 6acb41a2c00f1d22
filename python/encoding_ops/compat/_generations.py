"""The generations of PyTorch-Encoding that disagree under one name, oldest first."""

from typing import Literal, get_args

Generation = Literal["0.4", "0.5", "fastfcn", "1.0", "2021"]
GENERATIONS: tuple[Generation, ...] = get_args(Generation)
NEWEST = GENERATIONS[-1]
