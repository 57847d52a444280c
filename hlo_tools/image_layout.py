"""The file of a bundle that says how an image becomes tiles, and how a prompt shows them."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hloserve.common.errors import HloserveError
from hloserve.common.text_files import read_json
from hloserve.hlo_tools.contract import IMAGE_LAYOUT_FILE

_Side = Annotated[int, Field(ge=0, le=4096)]  # in pixels


class ImageLayout(BaseModel):
    """A tile is a grid of tokens, which the vision program takes whole."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    patch_size: int = Field(gt=0, le=256)  # pixels along a patch's side
    merge_size: int = Field(gt=0, le=64)  # patches along a token's side
    resample: int = Field(ge=0, le=5)  # one of Pillow's filters

    # `square`: one tile of `tile_size`. `tiles`: as many as cover the image once its longer side
    # is `longest_edge`, and one more for all of it. `bounded`: one tile near the image's own size,
    # from `min_tokens` to `max_tokens`. `filled`: the largest tile within `max_tokens`.
    fit: Literal["square", "tiles", "bounded", "filled"]
    tile_size: _Side = 0
    longest_edge: _Side = 0
    min_tokens: float = Field(default=1, gt=0)
    max_tokens: float = Field(default=1, gt=0)

    slot: str = Field(min_length=1)  # what the chat template writes for an image
    token: str = Field(min_length=1)  # that each token of a tile has as its id
    # What takes the slot's place. `{tile}` stands for the tokens of one.
    text: str = "{tile}"  # for the whole image; it comes last
    tile_text: str = "{tile}"  # for a part, which may show its `{row}` and `{column}`, from 1 on
    row_end: str = ""
    grid_end: str = ""

    is_mutual: bool = False  # whether the step lets a tile's tokens see each other

    @model_validator(mode="after")
    def _check_tile(self) -> Self:
        if self.fit in ("square", "tiles") and (not self.tile_size or self.tile_size % self.unit):
            raise ValueError(f"a tile's side must be a multiple of {self.unit} pixels")
        return self

    @property
    def unit(self) -> int:
        """Pixels along a token's side."""
        return self.patch_size * self.merge_size

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path))
        except ValidationError as error:
            fault = error.errors()[0]
            name = "".join(f"{step}: " for step in fault["loc"])
            raise HloserveError(f"cannot read {path}: {name}{fault['msg']}") from None

    def as_file(self) -> dict[str, str]:
        return {IMAGE_LAYOUT_FILE: self.model_dump_json(indent=1, exclude_defaults=True) + "\n"}
