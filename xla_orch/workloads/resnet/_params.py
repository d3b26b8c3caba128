"""The workload's `params`."""

from pathlib import Path
from typing import Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from xla_orch.workloads._planned import Planned


class Params(Planned):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    depth: Literal[10, 18, 34, 50, 101, 152] = 10
    width: PositiveInt = 16
    """Channels of the first stage. The published models have 64."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of convolutions and products. Weights and optimiser state are float32."""
    fsdp: bool = False
    """Also splits weights and optimiser state over the mesh's first axis."""

    data: str = "digits"
    """A folder with a subfolder for each class, an .npz file, `digits` or `synthetic`."""
    size: PositiveInt = 32
    """The side of synthetic images, and of those from a folder once they are scaled and cropped."""
    classes: PositiveInt = 1000
    """Of synthetic images."""
    held_out: float = Field(0.2, gt=0, lt=1)
    """The share of the images on which accuracy is measured."""

    steps: PositiveInt = 200
    batch: int = Field(64, ge=2)
    lr: PositiveFloat = 0.1
    """The peak of a linear warm-up and a cosine decay."""
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 5e-4
    seed: int = Field(0, ge=0, lt=2**32)

    @field_validator("data")
    @classmethod
    def _exists(cls, data: str) -> str:
        if data not in ("digits", "synthetic") and not Path(data).expanduser().exists():
            raise ValueError(f"there is no folder or file {data!r}")
        return data

    @model_validator(mode="after")
    def _divides(self, info: ValidationInfo) -> "Params":
        if self.shardings is not None:
            if self.fsdp:
                raise ValueError("fsdp is a hand-written sharding. Leave it out.")
            return self
        mesh = (info.context or {}).get("mesh") or {}
        if self.batch % (replicas := next(iter(mesh.values()), 1)):
            raise ValueError(f"batch ({self.batch}) must be a multiple of {replicas} on {mesh}")
        return self
