"""Writes a report's files: the HTML page, its figures and its tables."""

import base64
import mimetypes
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import jinja2
import pandas as pd

from torchswarm.studies.records import Results, write_csv
from torchswarm.studies.report.agents import UPDATES_TABLE
from torchswarm.studies.report.content import ReportTable, build_frame, make_slugs
from torchswarm.studies.report.findings import PAPER_CITATIONS, describe_findings
from torchswarm.studies.report.formatting import format_value
from torchswarm.studies.report.pendulum import PENDULUM_TASKS
from torchswarm.studies.report.tables import build_tables
from torchswarm.studies.store.layout import CONFIG_FILE, FIGURES_DIRECTORY, REPORT_FILE, TABLES_DIRECTORY
from torchswarm.studies.store.output_directory import OutputDirectory

_PNG_DPI = 150  # above _DISPLAY_DPI, so that figures stay sharp on dense screens
_DISPLAY_DPI = 105  # the page shows all figures at this scale, so that their text has one size
_PNG_COMPRESSION_LEVEL = 3  # of zlib; faster than Pillow's default of 6
_TRUETYPE_FONTS = 42  # Matplotlib's `pdf.fonttype`; publishers reject its default, Type 3
_INFO_KEYS_SHOWN_ELSEWHERE = ("name", "devices", "methods", "command", "sweep")


@dataclass
class Report:
    """The files that a report consists of, and the contents of its tables."""

    html: Path
    figures: dict[str, Path]  # PNG files by name, each with a PDF of the same stem
    tables: dict[str, pd.DataFrame]  # by name, each also in tables/NAME.csv
    gif: Path | None  # the pendulum's swing-up
    animations: dict[str, Path] = field(default_factory=dict)  # a GIF per environment that can render


@dataclass
class _EmbeddedFigure:
    """A figure as the HTML template needs it."""

    name: str
    title: str
    caption: str
    width: int  # in CSS pixels
    png_uri: str
    pdf_uri: str


def write_report(directory: str | Path) -> Report:
    """Write `report.html`, `figures/` and `tables/` from the results stored in a run's `directory`."""
    return write_document(Results.load(directory), Path(directory))


def write_document(results: Results, directory: Path) -> Report:
    """Replace the report in `directory`, and remove the figures and tables that only the old one had."""
    tables = build_tables(results)
    output_directory = OutputDirectory(directory)
    output_directory.check_names_available([REPORT_FILE])
    with output_directory.hold_lock("report"):
        prefixes = (f"{FIGURES_DIRECTORY}/", f"{TABLES_DIRECTORY}/")
        previous_files = {name for name in output_directory.list_managed_files() if name.startswith(prefixes)}
        with output_directory.stage_files() as staging_directory:
            csv_uris = _save_tables(results, tables, staging_directory / TABLES_DIRECTORY)
            figures = _save_figures(results, staging_directory / FIGURES_DIRECTORY)
            gif = _save_swing_up(results, staging_directory / FIGURES_DIRECTORY / "swing_up.gif")
            animations = _save_animations(results, staging_directory / FIGURES_DIRECTORY)
            page = _render_page(results, tables, csv_uris, figures, gif, animations, directory / CONFIG_FILE)
            (staging_directory / REPORT_FILE).write_text(page, encoding="utf-8")
            stale_files = [name for name in previous_files if not (staging_directory / name).exists()]
        output_directory.remove_managed_files(stale_files)
    return Report(
        html=directory / REPORT_FILE,
        figures={figure.name: directory / FIGURES_DIRECTORY / f"{figure.name}.png" for figure in figures},
        tables={table.name: table.frame for table in tables},
        gif=gif and directory / FIGURES_DIRECTORY / gif.name,
        animations={path.stem: directory / FIGURES_DIRECTORY / path.name for path in animations.values()},
    )


def build_report_link(relative_directory: Path) -> str:
    """Return the URL of the report in `relative_directory`, which is relative to the linking page."""
    return f"./{quote((relative_directory / REPORT_FILE).as_posix())}"


def convert_to_rows(frame: pd.DataFrame) -> list[list[object]]:
    """Return the rows of `frame` as Python values, with None for missing ones."""
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def _save_tables(results: Results, tables: list[ReportTable], directory: Path) -> dict[str, str]:
    """Write a CSV file per table and one of all PPO updates, and return each table's data URI by name."""
    frames = {table.name: table.frame for table in tables}
    updates = [{"agent": training.name, **row} for training in results.trainings for row in training.rows]
    if updates:
        frames[UPDATES_TABLE] = build_frame(updates)
    for name, frame in frames.items():
        write_csv(directory / f"{name}.csv", list(frame.columns), convert_to_rows(frame))
    return {table.name: _encode_data_uri(directory / f"{table.name}.csv") for table in tables}


def _save_figures(results: Results, directory: Path) -> list[_EmbeddedFigure]:
    import matplotlib

    from torchswarm.studies.report.plots import build_plots

    directory.mkdir(parents=True, exist_ok=True)
    figures = []
    for plot in build_plots(results):
        png_path = directory / f"{plot.name}.png"
        pdf_path = png_path.with_suffix(".pdf")
        plot.figure.savefig(png_path, dpi=_PNG_DPI, pil_kwargs={"compress_level": _PNG_COMPRESSION_LEVEL})
        with matplotlib.rc_context({"pdf.fonttype": _TRUETYPE_FONTS}):
            plot.figure.savefig(pdf_path, metadata={"CreationDate": None})
        figures.append(
            _EmbeddedFigure(
                name=plot.name,
                title=plot.title,
                caption=plot.caption,
                width=round(plot.figure.get_figwidth() * _DISPLAY_DPI),
                png_uri=_encode_data_uri(png_path),
                pdf_uri=_encode_data_uri(pdf_path),
            )
        )
    return figures


def _save_swing_up(results: Results, path: Path) -> Path | None:
    """Return `path`, or None if `results` has no pendulum policy."""
    policy = next((policy for policy in results.policies if policy.task in PENDULUM_TASKS), None)
    if policy is None:
        return None
    from torchswarm.analysis.animation import save_swing_up

    save_swing_up({"before training": policy.before, "after training": policy.after}, path)
    return path


def _save_animations(results: Results, directory: Path) -> dict[str, Path]:
    """Write the GIF of each policy that has one, and return the paths by task."""
    animations = {
        policy.task: policy.animation for policy in results.policies if policy.animation is not None
    }
    paths = {}
    for (task, gif_bytes), slug in zip(animations.items(), make_slugs(animations), strict=True):
        paths[task] = directory / f"episode_{slug}.gif"
        paths[task].write_bytes(gif_bytes.tobytes())
    return paths


def _encode_data_uri(path: Path) -> str:
    return f"data:{mimetypes.types_map[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"


def _format_info_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items())
    if isinstance(value, list):
        return " ".join(map(str, value))
    return format_value(value)


def _render_page(
    results: Results,
    tables: list[ReportTable],
    csv_uris: dict[str, str],
    figures: list[_EmbeddedFigure],
    gif: Path | None,
    animations: dict[str, Path],
    config_path: Path,
) -> str:
    run_info = {}
    for key, value in results.info.items():
        if key not in _INFO_KEYS_SHOWN_ELSEWHERE and (text := _format_info_value(value)):
            run_info[key] = text
    config_text = None
    if config_path.is_file():
        config_text = config_path.read_text(encoding="utf-8", errors="replace")
    sweep_directory = results.info.get("sweep")
    template = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(
        title=results.info.get("name") or results.study,
        run_info=run_info,
        findings=describe_findings(results),
        citation=PAPER_CITATIONS.get(results.study),
        command=results.info.get("command"),
        sweep_link=sweep_directory and build_report_link(Path(sweep_directory)),
        tables=tables,
        csv_uris=csv_uris,
        figures=figures,
        gif_uri=gif and _encode_data_uri(gif),
        animation_uris={task: _encode_data_uri(path) for task, path in animations.items()},
        config_text=config_text,
    )
