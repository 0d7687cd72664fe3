"""Serving, against the steps that it is made of and against the laws of a queue."""

import json

import numpy as np
import pytest

import lite_mlu
from lite_mlu.language.serving.costs import Chunk, Decoding, StepCosts
from lite_mlu.language.serving.requests import read_requests, requests_at
from lite_mlu.language.serving.stretches import straight_stretch
from support.commands import lite_mlu_command

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 8000,
    "dtype": "bfloat16",
}
TOKEN_BYTES = 4 * 2 * 2 * 128 * 2  # layers, keys and values, heads, their width, bfloat16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("small")
    (path / "config.json").write_text(json.dumps(CONFIG))
    return path


@pytest.fixture(scope="module")
def model(folder):
    return lite_mlu.load(folder)


def equal(count, inputs, outputs, apart=0, **more):
    sizes = {"input_tokens": inputs, "output_tokens": outputs}
    return [{"arrival_s": n * apart, **sizes, **more} for n in range(count)]


def most_at_once(served):
    spans = [(own["first_token_s"], own["last_token_s"]) for own in served.to_dict()["requests"]]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def with_room_for(folder, tokens, requests, **options):
    room = lite_mlu.serve(lite_mlu.load(folder), requests, **options).server.room.capacity
    whole = lite_mlu.load(folder).options.chip.dram.capacity_bytes
    size = int(whole - room + tokens * TOKEN_BYTES)
    return lite_mlu.load(folder, overrides={"dram.capacity_bytes": size})


@pytest.mark.parametrize("options", [{}, {"tensor_parallel": 2}, {"pipeline_parallel": 2}])
def test_requests_that_never_meet_take_what_their_steps_do(model, options):
    model = model.with_options(**options)
    served = lite_mlu.serve(model, equal(2, 100, 41, apart=0.03))
    prompt, step = (lite_mlu.estimate_step(model, *sizes) for sizes in [(100, 100), (120, 1)])
    assert served.ttft_seconds.mean == pytest.approx(prompt.seconds, rel=0.001)
    assert served.tpot_seconds.mean == pytest.approx(step.seconds, rel=0.01)
    idle = served.seconds / 2 - prompt.seconds - 40 * step.seconds
    at_rest = idle * step.chip.static_watts * step.cards
    joules = (prompt.energy_joules + 40 * step.energy_joules + at_rest) / 41
    assert served.joules_per_token == pytest.approx(joules, rel=0.02)


def test_requests_that_come_together_share_their_steps(model):
    served = lite_mlu.serve(model, equal(16, 8, 200), max_batch=8)
    step = lite_mlu.estimate_step(model, context=108, batch=8)
    assert served.tpot_seconds.mean == pytest.approx(step.seconds, rel=0.02)
    assert most_at_once(served) == 8


def test_a_long_prompt_is_cut_and_others_go_on_meanwhile(model):
    requests = [*equal(1, 16, 100), {"arrival_s": 0.002, "input_tokens": 2048, "output_tokens": 1}]
    whole, cut = (lite_mlu.serve(model, requests, max_step_tokens=n) for n in (4096, 256))
    assert max(cut.log.gaps) < 0.25 * max(whole.log.gaps)
    assert cut.log.requests[1].first_token_s > whole.log.requests[1].first_token_s


def test_clients_wait_for_their_answers_and_their_clocks_start_then(model):
    served = lite_mlu.serve(model, equal(6, 32, 20), concurrency=2)
    first, _, third, *_ = served.log.requests
    assert most_at_once(served) == 2
    assert third.start_s == first.last_token_s
    assert served.ttft_seconds.p99 < third.start_s


def test_memory_bounds_the_batch_and_the_latest_request_gives_way(folder):
    requests = equal(6, 64, 65)
    served = lite_mlu.serve(with_room_for(folder, 320, requests), requests)
    preemptions = [own.preemptions for own in served.log.requests]
    assert served.cache_peak_bytes == 320 * TOKEN_BYTES
    assert preemptions[:2] == [0, 0] < preemptions[2:]
    assert served.tokens == 6 * 65


def test_a_request_that_can_never_fit_is_refused_by_its_line(folder, tmp_path):
    small = with_room_for(folder, 320, equal(1, 64, 1), max_step_tokens=64)
    (tmp_path / "a.csv").write_text("arrival_s,input_tokens,output_tokens\n0,300,21\n1,300,22\n")
    with pytest.raises(lite_mlu.Error, match="line 3: Its 321 tokens need"):
        lite_mlu.serve(small, tmp_path / "a.csv", max_step_tokens=64)


def test_a_shared_prefix_is_computed_and_stored_once(model):
    served = lite_mlu.serve(model, equal(4, 272, 40, apart=0.003, prefix="a", prefix_tokens=256))
    assert served.log.reused_tokens == 3 * 256
    assert served.cache_peak_bytes <= (256 + 4 * 64) * TOKEN_BYTES
    others = [own | {"prefix": n} for n, own in enumerate(equal(4, 272, 1, 1, prefix_tokens=256))]
    assert lite_mlu.serve(model, others).log.reused_tokens == 0


@pytest.mark.parametrize("acceptance", [0, 0.7, 1])
def test_speculation_gives_a_geometric_sum_of_tokens_a_step(model, acceptance):
    served = lite_mlu.serve(
        model, equal(40, 8, 201, apart=1), speculative_tokens=3, acceptance=acceptance
    )
    each = sum(acceptance**n for n in range(4))
    assert served.log.steps / 40 - 1 == pytest.approx(200 / each, rel=0.03)
    assert served.tokens == 40 * 201


def test_a_draft_takes_its_own_steps(model):
    options = {"speculative_tokens": 3, "acceptance": 1}
    free, paid = (lite_mlu.serve(model, equal(1, 8, 41), draft=d, **options) for d in (None, model))
    extra = 3 * lite_mlu.estimate_step(model, context=28).seconds / 4
    assert paid.tpot_seconds.mean - free.tpot_seconds.mean == pytest.approx(extra, rel=0.02)
    assert "no draft model" in free.notes[-1]


def test_the_engine_costs_time_but_no_cycles(folder, model):
    step = lite_mlu.estimate_step(model, context=18, batch=4)

    def token_seconds(**engine):
        own = lite_mlu.load(folder, overrides={"engine": engine})
        assert lite_mlu.estimate_step(own, context=18, batch=4).cycles == step.cycles
        return lite_mlu.serve(own, equal(4, 8, 21)).tpot_seconds.mean

    slow = token_seconds(efficiency=0.5, step_seconds=1e-3, request_seconds=1e-6)
    assert slow == pytest.approx(2 * step.seconds + 1e-3, rel=0.01)
    assert token_seconds(request_seconds=0.01) == pytest.approx(0.04)


def test_the_highest_rate_meets_the_target_and_a_higher_one_does_not(model):
    requests = requests_at(10, 100, 64, 16)
    served = lite_mlu.serve(model, requests, max_batch=4, ttft_target=0.004)
    waits = [served.at_rate(n * served.highest_rate).ttft_seconds.p99 for n in (1, 1.2)]
    assert waits[0] <= 0.004 < waits[1]
    assert lite_mlu.serve(model, requests, max_batch=4, tpot_target=1e-6).highest_rate == 0


@pytest.mark.parametrize("seed", range(4))
def test_every_request_is_served_in_any_setting(folder, seed):
    random = np.random.default_rng(seed)
    requests = [
        {
            "arrival_s": random.uniform(0, 0.01),
            "input_tokens": int(random.integers(33, 90)),
            "output_tokens": int(random.integers(1, 60)),
            "prefix": random.integers(3),
            "prefix_tokens": int(random.choice([0, 16, 32])),
        }
        for _ in range(40)
    ]
    limits = {"max_batch": 4, "max_step_tokens": 32}
    model = with_room_for(folder, 200, requests, **limits)
    speculation = {"speculative_tokens": 1, "acceptance": 0.5} if seed % 2 else {}
    if seed > 1:
        model = model.with_options(pipeline_parallel=2)
    served = lite_mlu.serve(model, requests, **limits, **speculation)
    for own, request in zip(served.log.requests, requests, strict=True):
        assert request["arrival_s"] < own.first_token_s <= own.last_token_s
        assert own.generated == request["output_tokens"]
    assert served.cache_peak_bytes <= served.server.room.capacity
    assert served.log.moments[-1].cache_bytes == 0


def errors_of(model, steps):
    lines, exact = StepCosts(model), StepCosts(model, exact=True)
    return [abs(lines.of(*own)[0] / exact.of(*own)[0] - 1) for own in steps]


def test_interpolation_between_contexts_and_batches_is_within_two_percent(model):
    sizes = np.random.default_rng(0).integers((2, 1), (100, 1500), (16, 2)).tolist()
    steps = [Decoding(batch, past=past) for batch, past in sizes]
    steps += [Decoding(batch=64, past=past) for past in (1, 31, 32, 255, 256, 287, 288, 3999)]
    assert max(errors_of(model, [(step,) for step in steps])) <= 0.02


@pytest.mark.parametrize(
    ("step", "lowest", "highest"),
    [
        (lambda new, _: (Decoding(), [Chunk(0, new)]), (20, 0), (1500, 1)),
        (lambda new, past: (Decoding(), [Chunk(past, new)]), (20, 2048), (300, 3500)),
        (lambda new, batch: (Decoding(batch, past=500), [Chunk(0, new)]), (20, 2), (1500, 16)),
    ],
    ids=["prompts", "chunks", "mixed"],
)
def test_interpolation_between_prompts_is_within_two_percent(model, step, lowest, highest):
    sizes = np.random.default_rng(0).integers(lowest, highest, (12, 2)).tolist()
    assert max(errors_of(model, [step(*own) for own in sizes])) <= 0.02


@pytest.mark.parametrize("seed", range(8))
def test_no_size_is_over_two_percent_off_beside_a_jump_or_a_bend(seed):
    random = np.random.default_rng(seed)
    place, change = random.integers(1025, 2048), random.uniform(-0.15, 0.15)

    def jumping(size):
        return np.array([(5000 + size) * (1 + change * (size > place)), 0])

    def bending(size):
        return np.array([5000 + size + 40 * abs(change) * max(size - place, 0), 0])

    for cost in (jumping, bending):
        for size in range(1024, 2049):
            stretch = straight_stretch(size, lambda own, n, at=cost: [own.on_a_line(n, at)])
            assert stretch.on_a_line(size, cost) == pytest.approx(cost(size), rel=0.02)


def test_interpolation_is_within_two_percent_on_two_server_cards_in_int4(tmp_path):
    """Between these lengths the activations outgrow gsram, and the exchanges start to overlap."""
    sizes = {"hidden_size": 3072, "intermediate_size": 8192}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | sizes | heads))
    model = lite_mlu.load(tmp_path, "a100", tensor_parallel=2, weights="int4")
    steps = [(Decoding(), [Chunk(0, new)]) for new in (1269, 1357, 1396, 1420)]
    assert max(errors_of(model, steps)) <= 0.02


def test_a_run_is_close_to_one_without_interpolation(model):
    sizes = np.random.default_rng(0).integers((20, 5), (1500, 30), (10, 2)).tolist()
    requests = [equal(1, *own)[0] | {"arrival_s": 0.001 * n} for n, own in enumerate(sizes)]

    def figures(exact):
        own = lite_mlu.serve(model, requests, max_batch=6, max_step_tokens=1024, exact=exact)
        return own.ttft_seconds.mean, own.tokens_per_second, own.tpot_seconds.mean

    assert figures(exact=False) == pytest.approx(figures(exact=True), rel=0.02)


@pytest.mark.parametrize(
    "text",
    [
        "arrival_s,input_tokens,output_tokens\n0,1200,7\n1.5,30,8\n",
        "\ufeffMy trace\r\n\r\nOutput_tokens;Input_Tokens;Arrival_s\r\n"
        "7;1.200;0\r\n8;30;1,5\r\n;;\r\n",
        'arrival_s,input_tokens,output_tokens,user\n0,"1,200",7.0,a\n1.5,30,8,b',
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:59.6805900,1200,7\n2023-11-16 18:16:01.1805900,30,8\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_requests(text, tmp_path):
    (tmp_path / "a.csv").write_text(text, newline="")
    found = read_requests(tmp_path / "a.csv")
    sizes = [(own.arrival_s, own.input_tokens, own.output_tokens) for own in found]
    assert sizes == [(0, 1200, 7), (1.5, 30, 8)]


@pytest.mark.parametrize(("cell", "count"), [('"2,000"', 2000), ("2 000", 2000), ("2.000", 2)])
def test_round_thousands_are_told_from_decimals(cell, count, tmp_path):
    (tmp_path / "a.csv").write_text(f"arrival_s,input_tokens,output_tokens\n0.5,{cell},1\n")
    assert read_requests(tmp_path / "a.csv")[0].input_tokens == count


def test_arrivals_under_another_name_are_not_passed_over(tmp_path):
    (tmp_path / "a.csv").write_text("time,input_tokens,output_tokens\n4,2,3\n")
    with pytest.raises(lite_mlu.Error, match="no column arrival_s, but has time"):
        read_requests(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,5,0", "line 2.*output_tokens"),
        ("0,5.5,1", "line 2.*input_tokens"),
        ("soon,5,1", "line 2.*arrival_s"),
        ("15:46.7,5,1", "cut it short"),
        ("0,99999999999,1", "limit"),
        ("", "1 to 1,000,000 requests"),
    ],
)
def test_a_bad_row_is_refused(row, message, tmp_path):
    (tmp_path / "a.csv").write_text(f"arrival_s,input_tokens,output_tokens\n{row}\n")
    with pytest.raises(lite_mlu.Error, match=message):
        read_requests(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requests": [{"input_token": 1}]}, "Did you mean 'input_tokens'"),
        ({"requests": equal(1, 8, 1, prefix_tokens=9)}, "longer than its input"),
        ({"max_batch": 0}, "max_batch is 0"),
        ({"speculative_tokens": 2}, "need an acceptance"),
        ({"acceptance": 0.5}, "go with speculative_tokens"),
        ({"ttft_target": -1}, "positive"),
    ],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.serve(model, **{"requests": equal(1, 8, 1)} | options)


def test_the_command_writes_the_report_and_the_page(folder, model, tmp_path):
    traffic = "--input-tokens", 32, "--output-tokens", 8, "--clients", 2, "--tpot-target", 1
    files = "--json", tmp_path / "a.json", "--html", tmp_path / "a.html"
    outcome = lite_mlu_command("serve", folder, *traffic, *files)
    served = lite_mlu.serve(model, equal(8, 32, 8), concurrency=2, tpot_target=1)
    assert json.loads((tmp_path / "a.json").read_text()) == served.to_dict()
    assert f"{served.tokens_per_second:,.1f} tokens a second" in outcome.out
    assert (tmp_path / "a.html").read_text().count('<figure class="plot">') == 5
    assert "Latency against throughput" in served._repr_html_()


def test_the_command_keeps_the_requests_and_refuses_two_sources(folder, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("input_tokens,output_tokens\n8,2\n")
    lite_mlu_command("serve", folder, "--requests", path, "--json", path, status=1)
    lite_mlu_command("serve", folder, "--requests", path, "--rate", 2, status=2)
    lite_mlu_command("serve", folder, status=2)
    assert path.read_text().endswith("8,2\n")
