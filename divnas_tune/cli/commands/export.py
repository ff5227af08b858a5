"""`divnas export`."""

import argparse
from pathlib import Path

from divnas_tune.cli.parsing import parse_optional_path
from divnas_tune.pipeline.export import EXPORT_FORMATS, export_saved_model
from divnas_tune.training.export.input_spec import build_example_code, format_input_summary


def run_command(args: argparse.Namespace) -> None:
    """Export the model that `args` name, and print how to call it."""
    model, paths = export_saved_model(
        Path(args.model).expanduser(),
        member=args.member,
        output_directory=parse_optional_path(args.out),
        formats=[args.format] if args.format else EXPORT_FORMATS,
    )
    print("Wrote", " and ".join(map(str, paths.values())))
    print(f"Cell       {model.cell}, with {model.params:,} parameters")
    print(format_input_summary(model))
    if "onnx" in paths:
        example_code = build_example_code(model, paths["onnx"].absolute())
        print(f"\nTo classify an image with ONNX Runtime:\n\n{example_code}")
