"""The schema of a config file. A table with a `kind` is validated against its component's signature."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

TomlTable = dict[str, Any]
Fraction = Annotated[float, Field(ge=0, lt=1)]
AUTO = "auto"
MAX_FULLY_READ_PAGES, SAMPLED_PAGES = 100, 16


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class DataSection(ConfigSection):
    source: TomlTable | None = None
    """The source component that lists the records. `--data` replaces it."""
    train: PositiveInt | PositiveFloat = 0.7
    """The size of the training split if the data defines no splits: a fraction, or a record count."""
    val: NonNegativeInt | Fraction = 0.15
    """The size of the validation split, as for `train`. The remainder is the test split."""
    split_seed: NonNegativeInt = 0
    """The random seed of the split, independent of `train.seed`."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """The number of cross-validation folds over all records. `fold` selects the test split."""
    fold: NonNegativeInt = 0
    """The zero-based index of the test fold."""
    few: NonNegativeInt = 15
    """With at most this many examples per class, the ridge solver trains on all, with no test split."""
    unlabelled: list[str] = []
    """Directories or tables of unlabelled documents, for pseudo-labelling. `--unlabelled` sets it."""
    classes: list[str] = []
    """Zero-shot classes, which are recognized by name and need no examples. `--classes` sets it."""
    keep_overlaps: bool = False
    """Report duplicates across predefined splits without removing them, to match a published benchmark."""
    skip_unreadable: bool = False
    """Skip unreadable files, and list them in the run."""

    @field_validator("train")
    @classmethod
    def _validate_split_size(cls, value: float) -> float:
        if isinstance(value, float) and value >= 1:
            raise ValueError(f"expected a fraction below 1 or an integer count, not {value}.")
        return value


class DocumentsSection(ConfigSection):
    max_pages: PositiveInt | None = None
    """The maximum number of evenly spaced pages read per file. By default all, or 16 if it has over 100."""
    ocr: bool | None = None
    """Whether to run OCR on an image with no `text`. By default true, except for photos in a table."""

    def get_page_limit(self, count: int) -> int:
        """Return the maximum number of pages to read from a file of `count` pages."""
        return min(count, self.max_pages or (count if count <= MAX_FULLY_READ_PAGES else SAMPLED_PAGES))


class BranchSection(ConfigSection):
    input: str | list[str]
    """An input name, a list of names, or "auto" for all of the data's inputs that the encoder supports."""
    encoder: TomlTable
    """The component that encodes the input as a vector."""
    adapter: TomlTable | None = None
    """The component after the encoder. A linear adapter is appended if the fusion needs another width."""
    frozen: bool = False
    """Freeze the whole encoder. Its output is then computed once per page and cached."""
    enabled: bool = True
    """`false` removes the branch."""
    follows: str | None = None
    """The name of a branch that this one supplements. Disabling that branch also disables this one."""


class HeadSection(ConfigSection):
    hidden: NonNegativeInt = 0
    """The width of a linear layer before the classifier, or 0 for none."""
    dropout: Fraction = 0.5
    """The dropout rate before and after the hidden layer, if there is one."""


class TrainSection(ConfigSection):
    optimizer: Literal["sgd", "adamw", "lbfgs", "auto"] = "sgd"
    """`lbfgs` and `auto` need every branch frozen. `auto` is ridge if applicable, or else `lbfgs`."""
    epochs: PositiveInt = 100
    """The maximum number of epochs or, for `lbfgs`, of iterations."""
    batch_size: PositiveInt = 16
    """The number of pages per step, summed over all processes."""
    lr: PositiveFloat = 0.01
    """The initial learning rate."""
    schedule: Literal["sqrt", "cosine", "constant"] = "sqrt"
    """The learning rate schedule. `sqrt` is the paper's: `lr * (1 - step / steps) ** 0.5`."""
    momentum: Fraction = 0.9
    """The momentum of `sgd`."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """The weight decay of `sgd` and `adamw`."""
    clip_norm: Annotated[float, Field(ge=0)] = 5.0
    """The maximum gradient norm for `sgd` and `adamw`. 0 disables clipping."""
    l2: PositiveFloat | None = None
    """The L2 penalty of `lbfgs` (`1 / C`), 0.1 by default. If it is set, `auto` uses `lbfgs`."""
    patience: NonNegativeInt = 10
    """The number of epochs without validation improvement before early stopping. 0 disables it."""
    modality_dropout: Fraction = 0.0
    """The probability of masking one of a page's inputs in training, for robustness to absent inputs."""
    cross_validation: NonNegativeInt = 5
    """The number of folds of train and validation that `lbfgs` calibrates on before a refit. 0 is off."""
    seed: NonNegativeInt = 0
    """The random seed of initialization, shuffling, dropout and augmentation."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The training device. `auto` prefers CUDA, then MPS, then the CPU."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype of trainable encoders in training steps. `auto` uses bfloat16 if the device supports it."""
    ocr_sample: NonNegativeInt = 40
    """The number of held-out documents that are rescored with OCR after training on supplied text."""
    trackers: list[Literal["tensorboard"]] = []
    """The experiment trackers that log each epoch, in the run's `logs` directory."""


class PredictSection(ConfigSection):
    early_exit: bool = False
    """Run the branches as a cascade in order of cost, and stop once the prediction is confident."""
    max_loss: Fraction = 0.005
    """The maximum loss of held-out accuracy from early exit."""
    unfamiliar: Fraction = 0.01
    """The false positive rate of out-of-distribution detection. 0 disables it."""


class ConfigFile(ConfigSection):
    data: DataSection = DataSection()
    documents: DocumentsSection = DocumentsSection()
    ocr: TomlTable = {}
    branches: dict[str, BranchSection]
    fusion: TomlTable = {}
    task: TomlTable = {}
    head: HeadSection = HeadSection()
    train: TrainSection = TrainSection()
    predict: PredictSection = PredictSection()
