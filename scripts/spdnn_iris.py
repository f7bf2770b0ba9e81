"""Train the semi-parallel paper's three iris networks and their merge, and compare them.

    python scripts/spdnn_iris.py --out run                  on synthetic eyes
    python scripts/spdnn_iris.py eyes/ --out run            on your images and masks
    python scripts/spdnn_iris.py --out run --segment new/   use a finished run

The same command resumes an interrupted run. The manual has the directory layouts and defaults.
"""

import argparse

from rwnn_cli.console import import_keras_silently, parse_image_size, print_text, report_errors


def create_parser() -> argparse.ArgumentParser:
    # Omitted options are absent from the result, so the library's defaults apply.
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("data", nargs="?", metavar="DATA", help="a directory of images and masks")
    parser.add_argument("--out", required=True, metavar="RUN", help="the run's directory")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=int, metavar="N", help="for each network; more extends a finished run")
    add("--size", type=parse_image_size, metavar="HxW", help="the size to stretch the images to")
    add("--parameters", type=int, metavar="N", help="the size of each network")
    add("--full-size", action="store_true", help="1.1M parameters at 96x128; needs a GPU")
    add("--parents", nargs="+", metavar="A.keras", help="two or more networks of your own")
    add("--batch-size", type=int, metavar="N", help="images in a step, over all GPUs")
    add("--learning-rate", type=float, metavar="R", help="for SGD with Nesterov momentum")
    add("--no-low-quality", dest="low_quality", action="store_false", help="no blur or shadows")
    add("--seed", type=int, metavar="N", help="for the weights, order and augmentation")
    add("--split-seed", type=int, metavar="N", help="for the choice of people to hold out")

    add = parser.add_argument_group("your own layout").add_argument
    add("--masks", metavar="DIR", help="the masks' directory, or a name such as 1st_manual")
    add("--mask-name", metavar="PATTERN", help="how a mask is named, such as '{stem}_iris'")
    add("--mask-class", metavar="N", help="the iris's value or #rrggbb color in the masks, or any")
    add(
        "--mask-orientation",
        choices=["displayed", "stored"],
        help="whether the masks follow the images' EXIF orientation; inferred by default",
    )
    add("--group", "--person", metavar="REGEX", help=r"the person in a path, such as '^(\d+)_'")
    add(
        "--near-duplicates",
        action=argparse.BooleanOptionalAction,
        help="keep copies of an image in one split (the default)",
    )
    add(
        "--pixel-range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="for images of more than 8 bits; inferred by default",
    )

    add = parser.add_argument_group("using a finished run").add_argument
    add("--segment", nargs="+", metavar="PATH", help="images, or directories of them")
    add("--to", metavar="DIR", help="where their masks go (default: RUN/segmented)")
    add("--model", metavar="NAME", help="spdnn (the default), parent1, parent2, ...")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = create_parser()
    options = vars(parser.parse_args(arguments))
    run, images = options.pop("out"), options.pop("segment", None)
    if conflicting := [name for name in options if (name in ("to", "model")) != bool(images)]:
        parser.error(
            f"{', '.join(conflicting)} cannot be used with{'' if images else 'out'} --segment"
        )

    with report_errors():
        import_keras_silently()
        from keras_rwnn.runs.iris import IrisTask, run_iris
        from keras_rwnn.runs.mask_files import segment_images

        if images:
            for path in segment_images(run, images, options.pop("to", None), **options):
                print_text(path)
        else:
            results = run_iris(options.pop("data", None), run, **options)
            print_text(IrisTask.format_results(results))


if __name__ == "__main__":
    main()
