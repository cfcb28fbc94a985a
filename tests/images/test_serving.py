"""Sends images to a real server, and tests which URLs it fetches."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from mbuild_runtime import InputError, SamplingParams
from mbuild_runtime.server import fetch
from mbuild_runtime.server.failures import MemoryBudgetError
from mbuild_runtime.server.memory_budget import Claim, MemoryBudget
from mbuild_runtime.utils.cancellation import cancelled_by
from support.images import asking, linked, picture, saved
from support.servers import serving

IMAGE = picture(70, 30)


class ImageHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        target = self.path.removeprefix("/go?") if self.path != "/loop" else "/loop"
        moved = self.path.startswith(("/go?", "/loop"))
        self.send_response(302 if moved else 404 if self.path == "/gone" else 200)
        if moved:
            self.send_header("Location", target)
        self.end_headers()
        with suppress(OSError):
            while self.path == "/endless":
                self.wfile.write(bytes(2**20))
            while self.path == "/slow" and not threading.Event().wait(0.02):
                self.wfile.write(b"x")
            self.wfile.write(saved(IMAGE))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two local image hosts. The server is allowed to fetch only from the first."""
    both = [ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) for _ in range(2)]
    for host in both:
        host.seen, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, daemon=True).start()
    yield both
    for host in both:
        host.shutdown()
        host.server_close()


@pytest.fixture(scope="module")
def ask(small, hosts):
    with serving(small.engine, "--allow-image-host", hosts[0].name) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)

        def streamed(image):
            chunks = client.chat.completions.create(
                model="mini",
                messages=asking("What?", image),
                temperature=0,
                max_tokens=12,
                stream=True,
            )
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        yield streamed


def test_inline_fetched_and_redirected_images_agree(ask, engine, hosts):
    expected = engine.chat(asking("What?", IMAGE), SamplingParams(temperature=0, max_tokens=12))
    urls = [f"http://{hosts[0].name}{path}" for path in ("/a.png", "/go?/a.png")]
    assert [ask(image) for image in (IMAGE, *map(linked, urls))] == [expected.text] * 3


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("http://{other}/a.png", "does not name"),
        ("http://{allowed}@{other}/a.png", "does not name"),
        ("http://{allowed}/go?http://{other}/a.png", "does not name"),
        ("http://{allowed}/go?file://{file}", "does not name"),
        ("http://{allowed}/loop", "more than 5 times"),
        ("http://{allowed}/gone", "answered 404"),
        ("http://{allowed}/endless", "larger than"),
        ("file://{file}", "reads no local file"),
        ("{file}", "reads no local file"),
        ("data:image/png;base64,AAAA", "is not a PNG"),
    ],
)
def test_a_forbidden_or_broken_image_url_is_rejected(ask, hosts, url, why, tmp_path):
    IMAGE.save(file := tmp_path / "a.png")
    with pytest.raises(openai.BadRequestError, match=why) as refused:
        ask(linked(url.format(allowed=hosts[0].name, other=hosts[1].name, file=file)))
    assert refused.value.body["message"].startswith("messages[0].content[1] ")
    assert hosts[1].seen == []


def test_a_slow_download_times_out(hosts, monkeypatch):
    monkeypatch.setattr(fetch, "SECONDS", 0.2)
    with pytest.raises(InputError, match="took more than"):
        fetch.Fetcher(["127.0.0.1"])(f"http://{hosts[0].name}/slow")


def test_a_download_stops_when_its_request_is_cancelled(hosts):
    threading.Timer(0.2, (cancelled := threading.Event()).set).start()
    with cancelled_by(cancelled), pytest.raises(InputError, match="was cancelled"):
        fetch.Fetcher(["127.0.0.1"])(f"http://{hosts[0].name}/slow")


def test_a_download_counts_against_the_memory_budget(hosts):
    claim = Claim(MemoryBudget("requests", 2**22))
    with fetch.downloads_charged_to(claim):
        data = fetch.Fetcher(["127.0.0.1"])(f"http://{hosts[0].name}/a.png")
        assert claim.size == len(data)
        with pytest.raises(MemoryBudgetError):
            fetch.Fetcher(["127.0.0.1"])(f"http://{hosts[0].name}/endless")


@pytest.mark.parametrize("host", ["*", "https://images.example", ""])
def test_a_host_that_would_never_match_is_refused(host):
    with pytest.raises(InputError, match="HOST or HOST:PORT"):
        fetch.Fetcher([host])
