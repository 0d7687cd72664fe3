"""The work of `lite-mlu serve`."""

from pathlib import Path

import typer

from lite_mlu.cli.flags import ServerFlags, TrafficFlags
from lite_mlu.cli.job import Job
from lite_mlu.cli.outputs import check_outputs, write_json
from lite_mlu.cli.tables import show_serving
from lite_mlu.language.serving.requests import Requests, requests_at
from lite_mlu.language.serving.serve import serve
from lite_mlu.loading import load
from lite_mlu.pages.serving import serving_page
from mlu_sim.files import write_text
from mlu_sim.sources import note_source

_COUNT = 200
_COUNT_FOR_A_CLIENT = 4


def simulate(
    job: Job, traffic: TrafficFlags, server: ServerFlags, json: Path | None, html: Path | None
) -> None:
    requests = _requests(traffic)
    options = {key: value for key, value in vars(server).items() if value is not None}
    if server.draft:
        options["draft"] = load(server.draft)
    check_outputs(json, html)
    served = serve(job.model, requests, concurrency=traffic.clients, **options)
    write_json(json, json and served.to_dict())
    if html:
        write_text(html, serving_page(served, job.origin()))
    show_serving(served)


def _requests(flags: TrafficFlags) -> Requests:
    if flags.requests:
        if flags != TrafficFlags(flags.requests, clients=flags.clients):
            raise typer.BadParameter(
                "The file gives the sizes and the arrivals.", param_hint="--requests"
            )
        note_source(flags.requests)
        return flags.requests
    if not (flags.input_tokens and flags.output_tokens):
        raise typer.BadParameter(
            "Give either it, or --input-tokens and --output-tokens.", param_hint="--requests"
        )
    count = flags.count or (_COUNT_FOR_A_CLIENT * flags.clients if flags.clients else _COUNT)
    sizes = flags.input_tokens, flags.output_tokens, flags.prefix_tokens or 0
    return requests_at(flags.rate, count, *sizes)
