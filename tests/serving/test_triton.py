"""Runs a real tritonserver on a repository that `mbuild triton` wrote."""

import base64
import json
import queue
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from mbuild_runtime import Engine, SamplingParams
from support.cli import mbuild, refusal
from support.images import asking, picture, saved
from support.servers import MBUILD, eventually, free_ports, get, running
from support.tekken import EOS, byte_token
from support.tools import QUESTION, TOOLS, assert_valid

GREEDY = {"temperature": 0, "max_tokens": 24}
# This asks for four million tokens, so it outlasts every wait in these tests.
ENDLESS = {
    "text_input": "a",
    "sampling_parameters": {"max_tokens": 32000, "ignore_eos": True, "n": 128},
}
X, Y, INST = byte_token("x"), byte_token("y"), 3
FAIL_ON_LONG_PROMPTS = """
from mbuild_runtime.executors.cpu.executor import CpuExecutor

forward = CpuExecutor.forward
CpuExecutor.forward = lambda cpu, step, _: 1 / 0 if len(step.tokens) > 50 else forward(cpu, step)
"""


@contextmanager
def tritonserver(repository, *extra_flags):
    ports = dict(zip(["http", "grpc", "metrics"], free_ports(3), strict=True))
    flags = [f"--{name}-port={port}" for name, port in ports.items()]
    with running(*MBUILD, "tritonserver", repository, *flags, "--", *extra_flags) as server:
        addresses = SimpleNamespace(**{name: f"127.0.0.1:{port}" for name, port in ports.items()})
        server.wait_for(lambda: get(f"http://{addresses.http}/v2/health/ready"))
        yield server, addresses


@pytest.fixture(scope="module")
def triton(folder, vision_model, tmp_path_factory):
    work = tmp_path_factory.mktemp("triton")
    source = shutil.copytree(folder, work / "mini")
    mbuild("triton", source, "-o", work / "written")
    flags = ["--max-num-seqs", 1, "--kv-cache-bytes", "32MiB", "--no-prefix-cache", "--threads", 1]
    mbuild("triton", source, "-o", work / "written", "--name", "single", *flags)
    mbuild("triton", vision_model("small-3.1").engine, "-o", work / "written", "--name", "vision")
    shutil.rmtree(source)  # the repository stands alone, wherever it is moved
    repository = (work / "written").rename(work / "moved here")

    with tritonserver(repository) as (server, addresses):
        yield addresses
        server.process.terminate()
        assert server.process.wait(60) == 0, server.log.read_text()[-3000:]


def tensor(name, value):
    value = json.dumps(value) if isinstance(value, dict | list) else value
    array = np.array([value]) if isinstance(value, bool) else np.array([value.encode()], object)
    made = grpc.InferInput(name, [1], "BOOL" if isinstance(value, bool) else "BYTES")
    return made.set_data_from_numpy(array)


@contextmanager
def over_grpc(triton, model="mini", cancel=False, **inputs):
    arrived = queue.Queue()

    def responses():
        while True:
            response = arrived.get(timeout=120)
            if isinstance(response, Exception):
                raise response
            raw = response.get_response()
            yield {output.name: response.as_numpy(output.name).tolist() for output in raw.outputs}
            if raw.parameters["triton_final_response"].bool_param:
                return

    with grpc.InferenceServerClient(triton.grpc) as client:
        client.start_stream(lambda result, error: arrived.put(error or result))
        client.async_stream_infer(model, [tensor(*item) for item in inputs.items()])
        try:
            yield responses()
        finally:
            client.stop_stream(cancel_requests=cancel)


def infer(triton, **inputs):
    with over_grpc(triton, **inputs) as responses:
        return list(responses)


def over_http(triton, route, **body):
    # tritonclient has no method for /generate, the one HTTP route of a decoupled model.
    with http.InferenceServerClient(triton.http) as client:
        assert client.is_model_ready("mini")
        response = client._post(f"v2/models/mini/{route}", json.dumps(body), None, None)
        return response.status_code, bytes(response.read()).decode()


def test_grpc_whole_and_streamed(triton, engine):
    [expected] = engine.generate("Once", SamplingParams(**GREEDY, logprobs=0))
    names = [
        "finish_reason",
        "cumulative_logprob",
        "logprobs",
        "num_input_tokens",
        "num_output_tokens",
    ]
    ask = {"text_input": "Once", "sampling_parameters": GREEDY} | {
        f"return_{n}": True for n in names
    }
    [whole] = infer(triton, **ask)
    chosen = [row[token] for token, row in zip(expected.token_ids, expected.logprobs, strict=True)]
    assert whole["text_output"] == [f"Once{expected.text}".encode()]
    assert whole["finish_reason"] == [expected.finish_reason.encode()]
    assert whole["cumulative_logprob"] == [np.float32(sum(chosen))]
    assert [int(*row) for row in json.loads(whole["logprobs"][0])] == expected.token_ids
    assert whole["num_input_tokens"] == [len(expected.prompt_token_ids)]

    chunks = infer(triton, **ask, stream=True)
    assert b"".join(chunk["text_output"][0] for chunk in chunks).decode() == expected.text
    assert [chunk["num_output_tokens"] for chunk in chunks] == [[1]] * len(expected.token_ids)


def test_http_whole_and_streamed(triton):
    parameters = {"temperature": "0.5", "max_tokens": 30, "guided_choice": '["one two three"]'}
    ask = {"text_input": "Count", "exclude_input_in_output": True, "parameters": parameters}
    assert json.loads(over_http(triton, "generate", **ask)[1])["text_output"] == "one two three"
    lines = over_http(triton, "generate_stream", **ask, stream=True)[1].split("\n\n")[:-1]
    chunks = [json.loads(line.removeprefix("data: "))["text_output"] for line in lines]
    assert "".join(chunks) == "one two three" != chunks[0]


def generate(triton, **body):
    ask = {"text_input": "Once", "exclude_input_in_output": True, "temperature": 0, "max_tokens": 6}
    status, reply = over_http(triton, "generate", **ask | body)
    assert status == 200, reply
    return json.loads(reply)


def preferring(*tokens):
    return json.dumps({token: 200 - 50 * rank for rank, token in enumerate(tokens)})


def test_values_may_be_strings_as_in_nvidias_sample_client(triton, engine):
    def text(**sampling):
        ask = {"text_input": "Once", "exclude_input_in_output": True}
        return infer(triton, **ask, sampling_parameters=sampling)[0]["text_output"][0].decode()

    params = SamplingParams(temperature=0.1, top_p=0.95, max_tokens=100, seed=3, ignore_eos=True)
    strings = {"temperature": "0.1", "top_p": "0.95", "max_tokens": "100", "seed": "3"}
    unknown = {"output_kind": "delta"}
    assert text(**strings, **unknown, ignore_eos="True") == engine.generate("Once", params)[0].text
    assert text(structured_outputs=json.dumps({"choice": ["yes"]})) == "yes"
    assert text(guided_decoding=json.dumps({"regex": "no", "backend": "xgrammar"})) == "no"
    assert text(logit_bias=preferring(byte_token("1")), stop="11") == ""


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ({"bad_words": "", "stop_words": "", "pad_id": 2, "end_id": EOS}, "xxxxxx"),
        ({"bad_words": [""], "stop_words": [""], "top_p": 0, "beam_width": 1}, "xxxxxx"),
        ({"bad_words": [], "stop_words": []}, "xxxxxx"),
        ({"stop_words": "xx"}, "xx"),
        ({"stop_words": ["no", "xxx"]}, "xxx"),
        ({"parameters": {"stop_words": '["no", "xxx"]'}}, "xxx"),
        ({"stop_words": ["[INST]"], "logit_bias": preferring(INST, X), "min_length": 1}, "x"),
        ({"end_id": X, "stop_words": ["no"]}, ""),
        ({"end_id": Y, "logit_bias": preferring(EOS, X), "bad_words": ["</s></s>"]}, "xxx"),
        ({"end_id": -1, "logit_bias": preferring(EOS, X), "bad_words": ["</s></s>"]}, "xxx"),
        ({"bad_words": ["x"]}, "yyyyyy"),
        ({"bad_words": [" x"]}, "xxxxxx"),
        ({"sampling_parameters": '{"bad_words": [" x"]}'}, "yyyyyy"),
        (
            {"logit_bias": "", "embedding_bias_words": ["Q"], "embedding_bias_weights": [99]},
            "Q" * 6,
        ),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "12"}, "12"),
        ({"num_return_sequences": 2}, ["xxxxxx"] * 2),
    ],
)
def test_tensorrt_llms_inputs(triton, inputs, text):
    body = {"logit_bias": preferring(X, Y)} | inputs
    if not body["logit_bias"]:
        del body["logit_bias"]
    assert generate(triton, **body)["text_output"] == text


def test_tensorrt_llms_log_probabilities(triton, engine):
    [expected] = engine.generate("Once", SamplingParams(temperature=0, max_tokens=6, logprobs=0))
    values = [value for row in expected.logprobs for value in row.values()]
    reply = generate(triton, return_log_probs=True)
    assert reply["output_log_probs"] == pytest.approx(values)
    assert reply["cum_log_probs"] == pytest.approx(sum(values))


def test_chat_with_tools(triton):
    sampling = {"seed": 1, "temperature": 3, "n": 2}
    ask = {
        "messages": QUESTION,
        "tools": TOOLS,
        "tool_choice": "required",
        "sampling_parameters": sampling,
    }
    [whole] = infer(triton, **ask, return_finish_reason=True)
    assert whole["finish_reason"] == [b"tool_calls"] * 2
    chunks = infer(triton, **ask, stream=True)
    for choice, calls in enumerate(map(json.loads, whole["tool_calls"])):
        pieces = [piece for chunk in chunks for piece in json.loads(chunk["tool_calls"][choice])]
        for index, call in enumerate(calls):
            assert_valid(**call["function"])
            own = [piece["function"]["arguments"] for piece in pieces if piece["index"] == index]
            assert "".join(own) == call["function"]["arguments"]


def test_images(triton, vision_model):
    image = picture(70, 30)
    with Engine(vision_model("small-3.1").engine) as engine:
        expected = engine.chat(asking(image, "What?"), SamplingParams(**GREEDY)).text.encode()
    ask = {"model": "vision", "sampling_parameters": GREEDY, "exclude_input_in_output": True}
    beside = {"text_input": "What?", "image": base64.b64encode(saved(image)).decode()}
    raw = beside | {"text_input": "<s>[INST][IMG]What?[/INST]"}
    for inputs in (beside, raw, {"messages": asking(image, "What?")}):
        assert infer(triton, **ask, **inputs)[0]["text_output"] == [expected]
    with pytest.raises(InferenceServerException, match=r"image\[0\] is an image, and this engine"):
        infer(triton, **beside)


def test_requests_share_one_batch(triton):
    with over_grpc(triton, **ENDLESS, stream=True, cancel=True) as responses:
        next(responses)
        assert infer(triton, text_input="b")


def test_a_cancellation_reaches_the_engine(triton):
    with over_grpc(triton, "single", **ENDLESS, stream=True, cancel=True) as responses:
        next(responses), next(responses)
    assert infer(triton, model="single", text_input="b")  # it runs one request at a time


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"stream": True}, "one of text_input and messages"),
        ({"messages": "["}, "messages is not valid JSON"),
        ({"text_input": "a", "sampling_parameters": {"top_p": 2}}, "top_p"),
        ({"text_input": "a", "sampling_parameters": {"lora_name": "x"}}, "lora_name"),
        ({"text_input": "a", "sampling_parameters": {"max_tokens": "many"}}, "max_tokens"),
        ({"text_input": "a", "sampling_parameters": {"beam_width": 2}}, "beam_width"),
        ({"text_input": "a", "sampling_parameters": {"end_id": 9999}}, "end_id"),
        ({"text_input": "a", "tools": TOOLS}, "only a request with messages"),
        ({"text_input": "a " * 40000}, "context is 32768"),
    ],
)
def test_a_bad_request_names_its_cause(triton, inputs, message):
    with pytest.raises(InferenceServerException, match=message):
        infer(triton, **inputs)
    assert infer(triton, text_input="a")


@pytest.mark.parametrize("can_unload", [False, True])
def test_a_dead_engine_does_not_stay_ready(folder, tmp_path, can_unload):
    mbuild("triton", folder, "-o", tmp_path, "--threads", 1)
    with (tmp_path / "mini/1/model.py").open("a") as model:
        model.write(FAIL_ON_LONG_PROMPTS)
    flags = ["--model-control-mode=explicit", "--load-model=mini"] if can_unload else []
    with tritonserver(tmp_path, *flags) as (server, triton):
        assert infer(triton, text_input="a")
        with pytest.raises(InferenceServerException, match="ZeroDivisionError"):
            infer(triton, text_input="a " * 60)
        eventually(
            lambda: not get(f"http://{triton.http}/v2/models/mini/ready"), server.log.read_text
        )
        if can_unload:
            server.wait_for(lambda: "successfully unloaded 'mini'" in server.log.read_text())
            assert get(f"http://{triton.http}/v2/health/live")
        else:
            assert server.process.wait(60) == 0
            assert "stopping tritonserver" in server.log.read_text()


def test_a_folder_that_mbuild_did_not_write_is_never_replaced(folder, tmp_path):
    for _ in range(2):
        mbuild("triton", folder, "-o", tmp_path)
    (tmp_path / "mini/config.pbtxt").write_text('backend: "onnxruntime"')
    assert "will not be replaced" in refusal("triton", folder, "-o", tmp_path)
    assert "cannot name a model" in refusal("triton", folder, "-o", tmp_path, "--name", "../x")
    assert "inside the engine" in refusal("triton", folder, "-o", folder.parent)
