"""`compare --labels`."""

from dataclasses import replace
from pathlib import Path

from lite_mlu.cli import tables
from lite_mlu.cli.flags import ReportFlags
from lite_mlu.cli.job import Job, image_format
from lite_mlu.cli.outputs import check_outputs, write_json
from lite_mlu.data.batches import list_data, stream_feeds
from lite_mlu.data.labels import read_labels
from lite_mlu.quantization.accuracy import accuracy
from mlu_sim.errors import Error


def score(job: Job, reports: ReportFlags, labels: Path, precisions: str | None) -> None:
    if len(job.data.files or ()) != 1:
        raise Error("--labels needs one --input: a file or a folder with all the items.")
    if reports.html or reports.trace:
        raise Error("With --labels there is no page and no trace. --json has the table.")
    source = Path((job.data.files or [])[0]).expanduser()
    wanted = read_labels(labels, list_data(source).used)
    check_outputs(reports.json)
    names = (precisions or "").replace(",", " ").split()
    if "int8" in names:  # only then does calibration look for layers to spare
        job.how = replace(job.how, precision="int8")
    data = stream_feeds(source, job.model.network.inputs, image_format(job.data))
    rows = accuracy(job.model, data, wanted, names)
    write_json(reports.json, [row._asdict() for row in rows])
    tables.table(
        ["Precision", ">Top-1", ">Agreement", ">Cycles"],
        (
            [row.precision, f"{row.top_1:.2%}", f"{row.agreement:.2%}", f"{row.cycles:,}"]
            for row in rows
        ),
    )
