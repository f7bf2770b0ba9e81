"""The options and their help, for the commands that share them."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def _create_option(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


def _create_model_option(text: str) -> Any:
    return _create_option("Model", text)


def _create_training_option(text: str, *names: str) -> Any:
    return _create_option("Training", text, *names)


def _create_segmentation_option(text: str, *names: str) -> Any:
    return _create_option("Segmentation", text, *names)


DATA = (
    "digits, cifar10, cifar100, tiny-imagenet, fashion-mnist, a directory of class "
    "directories, an .npz, or a CSV of path,label."
)
TrainingData = Annotated[
    str, typer.Argument(help=f"{DATA} To segment, a directory of images and masks.")
]
RunDirectory = Annotated[
    Path, typer.Argument(metavar="RUN", help="The directory of a finished run.")
]
RunOrExport = Annotated[
    Path, typer.Argument(metavar="RUN|EXPORT", help="A finished run, or an exported model.")
]
Model = Annotated[
    str,
    typer.Option(help="smallest, largest, ensemble, or a member's number; or spdnn or parentN."),
]
TopK = Annotated[int | None, typer.Option(help="Print each image's N most probable classes.")]
MovedData = Annotated[Path | None, typer.Option(help="The run's data, if it has moved.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SkipUnreadable = Annotated[
    bool,
    typer.Option("--skip-unreadable", help="Skip unreadable files instead of stopping."),
]
Label = Annotated[
    str | None,
    _create_option("Data", "A table's label column, or a regex for the class in a path."),
]
LabelSeparator = Annotated[
    str | None, _create_option("Data", "The text between the labels in a cell, or none.")
]
SourceSplits = Annotated[
    bool | None,
    _create_option(
        "Data", "Keep the data's own splits (the default).", "--source-splits/--no-source-splits"
    ),
]
Group = Annotated[
    str | None,
    _create_option("Data", "A regex for the patient or video in a path; each stays in one split."),
]
NearDuplicates = Annotated[
    bool | None,
    _create_option(
        "Data",
        "Keep copies of an image in one split (the default).",
        "--near-duplicates/--no-near-duplicates",
    ),
]
PixelRange = Annotated[
    tuple[float, float] | None,
    typer.Option(
        help="For images of more than 8 bits; inferred by default.",
        metavar="BLACK WHITE",
        rich_help_panel="Data",
    ),
]
Backbone = Annotated[
    str | None,
    _create_model_option("Pretrained features: mobilenet_v3 (for photos), FILE.keras or none."),
]
FineTune = Annotated[bool | None, _create_model_option("Also train the backbone's last blocks.")]
Init = Annotated[str | None, _create_model_option("Start from the weights of this earlier run.")]
Family = Annotated[
    Literal["ws", "er", "ba", "ba_star"] | None, _create_model_option("The kind of graph.")
]
Neighbors = Annotated[int | None, _create_option("Model", "Ring neighbors, for ws.", "--k")]
Probability = Annotated[
    float | None,
    _create_option("Model", "The probability of rewiring (ws) or an edge (er).", "--p"),
]
NewEdges = Annotated[int | None, _create_option("Model", "Edges of each new node, for ba.", "--m")]
Node = Annotated[
    Literal["separable"] | None, _create_model_option("Depthwise separable convolutions.")
]
Nodes = Annotated[int | None, _create_model_option("Nodes in each stage of the largest member.")]
Stages = Annotated[int | None, _create_model_option("Stages; each halves the image.")]
Filters = Annotated[int | None, _create_model_option("The width of the stem.")]
Factor = Annotated[float | None, _create_model_option("How much wider each stage is.")]
HeadFilters = Annotated[int | None, _create_model_option("The width of the last convolution.")]
StemStride = Annotated[int | None, _create_model_option("1, 2 or 4.")]
Dropout = Annotated[float | None, _create_model_option("The dropout rate of each node.")]
Length = Annotated[int | None, _create_model_option("Members in a chain.")]
Step = Annotated[int | None, _create_model_option("Nodes pruned between members; 1 by default.")]
Chains = Annotated[
    int | None, _create_model_option("Chains, each from its own seed; 1 by default.")
]
MaxParameters = Annotated[int | None, _create_model_option("A budget for the smallest member.")]
Method = Annotated[
    str | None,
    _create_training_option(
        "Such as dcl (the default), independent, mothernets, dml, avgmkd or amtml."
    ),
]
Recipe = Annotated[
    str | None,
    _create_training_option(
        "Optimizer, schedule and augmentation, such as tuned, cosine or paper."
    ),
]
Epochs = Annotated[int | None, _create_training_option("Epochs of each member.")]
Interval = Annotated[int | None, _create_training_option("Epochs in a member's turn.")]
BatchSize = Annotated[int | None, _create_training_option("Images in a step, over all GPUs.")]
LearningRate = Annotated[float | None, _create_training_option("The highest rate.")]
DecayEvery = Annotated[
    int | None, _create_training_option("Epochs between drops in the paper's recipe.")
]
KernelDecay = Annotated[float | None, _create_training_option("Weight decay in the tuned recipe.")]
Patience = Annotated[
    int | None, _create_training_option("Stop after N epochs of no better validation.")
]
ClassWeight = Annotated[Literal["balanced"] | None, _create_training_option("Weigh classes alike.")]
Precision = Annotated[
    Literal["float32", "mixed_bfloat16", "mixed_float16"] | None,
    _create_training_option("Mixed precision."),
]
Flip = Annotated[
    bool | None, _create_training_option("Mirror images at random.", "--flip/--no-flip")
]
Shift = Annotated[
    float | None, _create_training_option("The largest shift, as a fraction; 0 for none.")
]
Rotate = Annotated[
    float | None, _create_training_option("The largest rotation, in degrees; 0 for none.")
]
TensorBoard = Annotated[
    bool, _create_training_option("Log each member's epochs to OUT/tensorboard.", "--tensorboard")
]
Teachers = Annotated[
    list[Path] | None,
    _create_training_option("A .keras model for avgmkd or amtml; repeat it for more.", "--teacher"),
]
Masks = Annotated[
    str | None, _create_segmentation_option("The masks' directory, or a name such as 1st_manual.")
]
MaskName = Annotated[
    str | None, _create_segmentation_option("How a mask is named, such as '{stem}_mask'.")
]
MaskClass = Annotated[
    str | None, _create_segmentation_option("One value or #rrggbb color to segment, any, or all.")
]
Ignore = Annotated[
    str | None, _create_segmentation_option("The value or color of unlabeled pixels, or none.")
]
MaskOrientation = Annotated[
    str | None, _create_segmentation_option("displayed or stored, for images with EXIF rotation.")
]
Parents = Annotated[
    list[str] | None, _create_segmentation_option("A .keras network to merge; repeat it for more.")
]
Parameters = Annotated[int | None, _create_segmentation_option("The size of the merged network.")]
TrainParents = Annotated[
    bool | None,
    _create_segmentation_option(
        "Train the parents too, for comparison.", "--train-parents/--no-train-parents"
    ),
]
Scale = Annotated[
    float | None, _create_segmentation_option("Work at this multiple of each image's size.")
]
PatchSize = Annotated[int | None, _create_segmentation_option("The side of a training patch.")]
Channels = Annotated[int | None, _create_segmentation_option("1 for grayscale, 3 for color.")]
StepsPerEpoch = Annotated[int | None, _create_segmentation_option("Batches in an epoch.")]
SplitSeed = Annotated[int | None, _create_segmentation_option("Fixes the held-out images.")]
MaskDirectory = Annotated[
    Path | None, _create_segmentation_option("Where to write masks; RUN/segmented by default.")
]
Threshold = Annotated[
    float | None, _create_segmentation_option("The probability above which a pixel is the object.")
]
Task = Annotated[str | None, typer.Option(help="classify (the default), segment or iris.")]
Preset = Annotated[
    str | None, typer.Option(help="Defaults for the other options: quick (the default) or paper.")
]
Seed = Annotated[
    int | None, typer.Option(help="Fixes the split, graphs, weights and order; 0 by default.")
]
Size = Annotated[str | None, typer.Option(help="Resize images to N or HxW.")]
Limit = Annotated[int | None, typer.Option(help="Train on a sample of N images.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the cost, and stop.")]
Jobs = Annotated[int | None, _create_option("Workers", "Train in N processes, one GPU each.")]
Scheduler = Annotated[str | None, _create_option("Workers", "The address of a Dask scheduler.")]
Threads = Annotated[int | None, _create_option("Workers", "Threads of each worker.")]
