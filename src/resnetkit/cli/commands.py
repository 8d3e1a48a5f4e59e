"""Each command's arguments and help.

A command's body is empty. `@command` passes its arguments to the public function of the same name,
so `resnet train` goes on in `api/train.py`. An option that is None is left to that function.
"""

from typing import Annotated

import typer
from typer import Argument, Option

from resnetkit.cli.dispatch import Version, commands_of

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
command = commands_of(app)

# Arguments that several commands take

WEIGHTS = (
    "A run folder, a model file, a Hugging Face id, or a name whose weights `resnet info` lists."
)
Weights = Annotated[str, Argument(metavar="MODEL", help=WEIGHTS)]
Model = Annotated[str, Argument(metavar="MODEL", help=f"{WEIGHTS} Or an .onnx export.")]
Data = Annotated[
    list[str],
    Argument(
        metavar="DATA",
        help="Class folders; a table; boxes as VOC, COCO, YOLO or a labelling tool's export; "
        "Parquet or WebDataset; CIFAR, IDX or ILSVRC files; an archive of any of those; "
        "or cifar10, cifar100, mnist or fashion-mnist. "
        "Give several to join them: for an image in two, the later label stands.",
    ),
]
Task = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="classify, multilabel, detect, segment, semantic or localize. "
        "By default the data decides.",
    ),
]
Layout = Annotated[
    str | None, Option(metavar="NAME", help="The format of DATA. By default its files decide.")
]
LabelColumn = Annotated[
    str | None, Option(metavar="A,B", help="The column or columns of a table that hold the labels.")
]
BoxColumns = Annotated[
    str | None,
    Option(metavar="NAMES", help="What each cell of a box's row is, such as x1,y1,x2,y2,label."),
]
LabelSeparator = Annotated[
    str | None,
    Option(metavar="CHARACTER", help="Split a table's label cell into several labels at this."),
]
Group = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        help="The part of a file's name that images of one patient, product or video share.",
    ),
]
RunFolder = Annotated[
    str | None, Option(metavar="RUN", help="The run folder. By default, a new one under runs/.")
]

Protocol = Annotated[
    str | None,
    Option(metavar="NAME", help="center (the default), ten-crop or dense. For boxes, multi-scale."),
]
Refine = Annotated[
    bool, Option("--refine", help="For a detector: box refinement and voting, as in appendix B.")
]
Tiles = Annotated[
    str | None,
    Option(
        metavar="auto|off|N",
        help="For boxes or pixels: see images in overlapping tiles of N px. By default auto.",
    ),
]
Ensemble = Annotated[
    list[str] | None, Option(metavar="MODEL", help="Average with this model too. Repeatable.")
]
Epochs = Annotated[
    float | None, Option(metavar="N", help="Rescale the whole schedule to this many epochs.")
]
Steps = Annotated[
    int | None, Option(metavar="N", help="Rescale the whole schedule to this many steps.")
]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images in a step, over all processes.")]
Settings = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Any other recipe field. Repeatable.")
]


# The commands


@app.callback()
def resnet(version: Version = False) -> None:
    """Train, evaluate and use the ResNets of He et al. (2015). Start with: resnet demo"""


@command("resnet train photos/")
def train(
    data: Data,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help=f"{WEIGHTS} With the recipe paper, fast or modern: an architecture's name.",
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="finetune (the default for photos and boxes), "
            "paper (for CIFAR and IDX), fast or modern.",
        ),
    ] = None,
    task: Task = None,
    out: RunFolder = None,
    epochs: Epochs = None,
    steps: Steps = None,
    minutes: Annotated[
        float | None,
        Option(metavar="N", help="Train the best model that this machine can in about this time."),
    ] = None,
    batch_size: BatchSize = None,
    lr: Annotated[float | None, Option(metavar="X", help="The peak learning rate.")] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Seeds the weights, the order and the split.")
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="Distil from this classifier.")
    ] = None,
    unlabelled: Annotated[
        str | None,
        Option(metavar="FOLDER", help="Photos for the teacher to label."),
    ] = None,
    recall: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=X",
            help="Choose a threshold that finds this much of the class, such as 0.95. Repeatable.",
        ),
    ] = None,
    set: Settings = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume from the run's last checkpoint.")
    ] = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Also write the curves as TensorBoard's files.")
    ] = False,
    layout: Layout = None,
    label_column: LabelColumn = None,
    box_columns: BoxColumns = None,
    label_separator: LabelSeparator = None,
    group: Group = None,
    folds: Annotated[
        int | None,
        Option(
            metavar="K", help="For small data: cross-validate the linear probe, then train on all."
        ),
    ] = None,
) -> None:
    """Train a classifier or a detector, and write it with a report."""


@command("resnet eval runs/photos-1 new-photos/ --report new.html")
def eval(
    model: Model,
    data: Data,
    split: Annotated[
        str | None, Option(metavar="NAME", help="By default test, else val, else all the data.")
    ] = None,
    protocol: Protocol = None,
    ensemble: Ensemble = None,
    refine: Refine = False,
    tiles: Tiles = None,
    report: Annotated[str | None, Option(metavar="FILE", help="Also write a report page.")] = None,
    layout: Layout = None,
    label_column: LabelColumn = None,
    box_columns: BoxColumns = None,
    label_separator: LabelSeparator = None,
    group: Group = None,
) -> None:
    """Score a model on labelled images."""


@command("resnet predict runs/photos-1 new-photos/ --min-score 0.8 --csv labels.csv")
def predict(
    model: Model,
    paths: Annotated[
        list[str],
        Argument(metavar="PATH", help="Image files, folders of them, videos, or a COCO file."),
    ],
    top: Annotated[
        int | None,
        Option(
            metavar="K", help="List the K best classes. --json has 5 by default. Not for detectors."
        ),
    ] = None,
    min_score: Annotated[
        float | None,
        Option(
            metavar="X",
            help="Give no label under this score, 0 to 1. A detector has its own default.",
        ),
    ] = None,
    csv: Annotated[
        str | None, Option(metavar="FILE", help="Also write the labels as a table.")
    ] = None,
    maps: Annotated[
        str | None, Option(metavar="FOLDER", help="Also write class activation maps.")
    ] = None,
    sort: Annotated[
        str | None, Option(metavar="FOLDER", help="Also copy each image into its class's folder.")
    ] = None,
    embeddings: Annotated[
        str | None,
        Option(metavar="FILE", help="Also write each image's features, as a row of a .npy file."),
    ] = None,
    masks: Annotated[
        str | None, Option(metavar="FOLDER", help="Also write each pixel's class, as a PNG.")
    ] = None,
    draw: Annotated[
        str | None,
        Option(metavar="FOLDER", help="Also write the images with their boxes or masks."),
    ] = None,
    coco: Annotated[
        str | None, Option(metavar="FILE", help="Also write the boxes as COCO results.")
    ] = None,
    dataset: Annotated[
        str | None,
        Option(metavar="FOLDER", help="Also write the images and boxes as a data set to correct."),
    ] = None,
    format: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="For --dataset: yolo, yolo-flat, voc or coco. By default yolo; with masks, coco.",
        ),
    ] = None,
    every: Annotated[
        int | None, Option(metavar="N", help="Of a video, take every Nth frame. By default all.")
    ] = None,
    protocol: Protocol = None,
    ensemble: Ensemble = None,
    refine: Refine = False,
    tiles: Tiles = None,
) -> None:
    """Label images, or find their objects. Exits with 1 if any cannot be read."""


@command("resnet label photos/ --out labels.csv")
def label(
    photos: Annotated[
        str,
        Argument(metavar="PHOTOS", help="A folder of images, at any depth. They need no labels."),
    ],
    out: Annotated[str, Option(metavar="FILE", help="The .csv table to write, or to resume.")],
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="By default resnet50_clip_gap. A run opens on its likely label errors.",
        ),
    ] = None,
    port: Annotated[
        int | None, Option(metavar="N", help="By default 8100. 0 takes any free port.")
    ] = None,
) -> None:
    """Label photos on a page in the browser, with suggestions."""


@command("resnet check photos/")
def check(
    data: Data,
    task: Task = None,
    items: Annotated[
        str | None, Option(metavar="FILE", help="Write what was read, as a JSON line an image.")
    ] = None,
    report: Annotated[
        str | None, Option(metavar="FILE", help="Write a page with samples of each class.")
    ] = None,
    layout: Layout = None,
    label_column: LabelColumn = None,
    box_columns: BoxColumns = None,
    label_separator: LabelSeparator = None,
    group: Group = None,
) -> None:
    """Find problems in data before training on it."""


@command("resnet report runs/photos-1 runs/photos-2 --out both.html")
def report(
    runs: Annotated[list[str], Argument(metavar="RUN", help="Finished run folders.")],
    out: Annotated[
        str | None, Option(metavar="FILE", help="By default, a new report-N.html here.")
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            "--data",
            metavar="DATA",
            help="Score the runs on this. By default, the validation images they share.",
        ),
    ] = None,
    layout: Layout = None,
    label_column: LabelColumn = None,
    box_columns: BoxColumns = None,
    label_separator: LabelSeparator = None,
    group: Group = None,
) -> None:
    """Write a page about a run, or say which of several runs is better."""


@command("resnet study figures")
def study(
    name: Annotated[
        str,
        Argument(
            metavar="NAME",
            help="figures, degradation, shortcuts, responses, gradients or activation.",
        ),
    ],
    data: Annotated[
        str | None,
        Argument(
            metavar="DATA",
            help="Data to train on, such as cifar10. `figures` alone draws our full runs.",
        ),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FOLDER", help="By default, a new one under runs/.")
    ] = None,
    depths: Annotated[
        str | None, Option(metavar="N,N", help="The networks' depths. By default the paper's.")
    ] = None,
    highway: Annotated[
        bool, Option("--highway", help="For degradation: also train highway networks.")
    ] = False,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Train each network this many times.")
    ] = None,
    epochs: Epochs = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    set: Settings = None,
    run: Annotated[
        list[str] | None,
        Option(
            "--run",
            metavar="RUN",
            help="For responses: measure this run, not new ones. Repeatable.",
        ),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume in a used study folder, reusing its runs.")
    ] = False,
    layout: Layout = None,
    label_column: LabelColumn = None,
    box_columns: BoxColumns = None,
    label_separator: LabelSeparator = None,
) -> None:
    """Draw the paper's figures, or rerun an experiment."""


@command("resnet export runs/photos-1 --out model.onnx --int8 --data photos/")
def export(
    model: Weights,
    out: Annotated[str, Option(metavar="FILE", help="The .onnx file to write.")],
    int8: Annotated[
        bool, Option("--int8", help="Quantise a classifier, if that keeps 99% of its accuracy.")
    ] = False,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="Labelled images to check the export on.")
    ] = None,
    unlabelled: Annotated[
        str | None, Option(metavar="FOLDER", help="Photos with no labels, in place of --data.")
    ] = None,
    layout: Layout = None,
    label_column: LabelColumn = None,
    box_columns: BoxColumns = None,
    label_separator: LabelSeparator = None,
) -> None:
    """Write a model as one verified ONNX file."""


@command("resnet serve model.onnx --port 8000")
def serve(
    model: Model,
    host: Annotated[
        str | None, Option(metavar="ADDRESS", help="By default 127.0.0.1: this machine only.")
    ] = None,
    port: Annotated[
        int | None, Option(metavar="N", help="By default 8000. 0 takes any free port.")
    ] = None,
    token: Annotated[
        str | None,
        Option(
            metavar="TEXT", help="Demand this bearer token. RESNETKIT_TOKEN keeps it out of ps."
        ),
    ] = None,
    open_to_all: Annotated[
        bool,
        Option(
            "--open-to-all",
            help="Answer anyone. Otherwise an address that others can reach gets a token.",
        ),
    ] = False,
    queue: Annotated[
        int | None,
        Option(metavar="N", help="Answer 503 when this many images wait. By default 256."),
    ] = None,
) -> None:
    """Label images over HTTP, and on a page in the browser."""


@command("resnet index resnet50 photos/ --out photos.index")
def index(
    model: Weights,
    folder: Annotated[
        str, Argument(metavar="FOLDER", help="Images, at any depth. They need no labels.")
    ],
    out: Annotated[
        str, Option(metavar="INDEX", help="A new folder, or an index to bring up to date.")
    ],
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="pooled (the default), vlad or fisher.")
    ] = None,
    dimensions: Annotated[
        int | None, Option(metavar="N", help="Shorten vectors by PCA; 0 keeps them whole.")
    ] = None,
    whiten: Annotated[
        bool, Option("--whiten", help="Give each dimension of the PCA the same weight.")
    ] = False,
) -> None:
    """Index a folder of images for search."""


@command("resnet search photos.index photo.jpg --top 20 --report matches.html")
def search(
    index: Annotated[str, Argument(metavar="INDEX", help="What `resnet index` wrote.")],
    image: Annotated[str, Argument(metavar="IMAGE", help="The image to look for.")],
    top: Annotated[
        int | None, Option(metavar="K", help="How many matches to give. By default 10.")
    ] = None,
    report: Annotated[
        str | None, Option(metavar="FILE", help="Also write a page of the matches.")
    ] = None,
) -> None:
    """Find the indexed images that are most like one."""


@command("resnet info resnet50")
def info(
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A model in any form, or an architecture's name."),
    ] = None,
) -> None:
    """Describe a model, or list the known names."""


@command("resnet convert resnet50.pth --arch resnet50-v1.5 --out model.safetensors")
def convert(
    file: Annotated[
        str, Argument(metavar="FILE", help="A checkpoint or state dict; with --to, a MODEL.")
    ],
    out: Annotated[
        str, Option(metavar="PATH", help="The file to write; with --to timm, the folder.")
    ],
    arch: Annotated[
        str | None, Option(metavar="NAME", help="The architecture, if several fit the tensors.")
    ] = None,
    prefix: Annotated[
        str | None, Option(metavar="NAME", help="Which network, if the file holds several.")
    ] = None,
    classes: Annotated[str | None, Option(metavar="A,B", help="The class names, in order.")] = None,
    multilabel: Annotated[
        bool, Option("--multilabel", help="Each class has its own sigmoid.")
    ] = False,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="What it subtracts from inputs of 0 to 1.")
    ] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="What it then divides by.")] = None,
    size: Annotated[
        int | None, Option(metavar="PX", help="The input's side; a detector's short side.")
    ] = None,
    long_side: Annotated[
        int | None, Option(metavar="PX", help="The most that a detector's long side gets.")
    ] = None,
    resize: Annotated[
        str | None, Option(metavar="RULE", help="crop the centre, or squash the whole image.")
    ] = None,
    scale_to: Annotated[
        int | None, Option(metavar="PX", help="The short side before the crop.")
    ] = None,
    interpolation: Annotated[
        str | None, Option(metavar="NAME", help="bilinear or bicubic.")
    ] = None,
    to: Annotated[
        str | None, Option(metavar="FORMAT", help="Write for timm or torchvision.")
    ] = None,
    single_head: Annotated[
        bool,
        Option(
            "--single-head",
            help="With --to: fit one last layer in place of what that library lacks.",
        ),
    ] = False,
    data: Annotated[
        list[str] | None,
        Option(
            "--data", metavar="DATA", help="The images for --single-head. By default the run's."
        ),
    ] = None,
    layout: Layout = None,
    label_column: LabelColumn = None,
    box_columns: BoxColumns = None,
    label_separator: LabelSeparator = None,
) -> None:
    """Convert weights from or to other libraries."""


@command("resnet demo")
def demo(out: RunFolder = None) -> None:
    """Train, score and predict on bundled images."""
