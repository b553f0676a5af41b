"""`--api-key-file`, on real servers whose file changes under them."""

import json
import os
from contextlib import closing

import grpc
import pytest

from berth.engine.metrics import Metrics
from berth.errors import BerthError
from berth.server.keys import Grant, Keys, read_key_file
from tests.protocols.test_oip_wire import stub, typed_request
from tests.server.test_workers import connection_to, workers_of
from tests.support.serving import run_berth, running_server, wait_until

A, B, C = (f"s3cret-{letter * 12}==" for letter in "abc")
FLAG = "s3cret-flag"


def status(client, key):
    headers = {"Authorization": f"Bearer {key}" if key else ""}
    return client.post("/v1/regress", json={"inputs": "a"}, headers=headers).status_code


def grpc_code(server, key):
    with grpc.insecure_channel(server.grpc_address) as channel:
        metadata = [("authorization", f"Bearer {key}")]
        return stub(channel).ModelInfer.future(typed_request("stars", ["a"]), 60, metadata).code()


def project(folder, text):
    """As the kubelet updates a Secret: a new folder, and a swap of the `..data` symlink."""
    (new := folder / f"..{len(list(folder.iterdir()))}").mkdir()
    (new / "keys").write_text(text)
    os.utime(new / "keys", (0, 0))
    (folder / "..tmp").symlink_to(new.name)
    (folder / "..tmp").rename(folder / "..data")
    if not (link := folder / "keys").is_symlink():
        link.symlink_to("..data/keys")
    return link


def test_keys_are_named_rotated_and_outlast_a_broken_file(tiny_repo, tmp_path):
    file = project(tmp_path, f"search {A}\nbilling {B}\n")
    flags = ["--model=stars", "--access-log", f"--api-key={FLAG}", f"--api-key-file={file}"]
    with running_server("--repo", tiny_repo, *flags) as server:
        server.headers["Authorization"] = f"Bearer {FLAG}"  # For /metrics.
        assert [status(server, key) for key in (A, B, FLAG)] == [200] * 3
        assert {status(server, key) for key in (C, A[:-1], "search", None)} == {401}
        assert grpc_code(server, B) == grpc.StatusCode.OK
        assert grpc_code(server, C) == grpc.StatusCode.UNAUTHENTICATED
        for name, count in {"search": 1, "billing": 2, "default": 1}.items():
            labels = f'code="ok",key="{name}",model="stars",version="1"'
            assert server.metric(f"berth_key_requests_total{{{labels}}}") == count

        project(tmp_path, f"search {C}\nbilling {B}\n")  # Of the same size and time.
        wait_until(lambda: status(server, C) == 200)
        assert status(server, A) == 401
        assert grpc_code(server, A) == grpc.StatusCode.UNAUTHENTICATED

        project(tmp_path, f"search {C}\n{A}\n")
        wait_until(lambda: server.metric("berth_key_file_failed"))
        assert [status(server, key) for key in (A, B, C, None)] == [401, 200, 200, 401]
        wait_until(lambda: "stay as they were: line 2 of --api-key-file" in server.log)

        project(tmp_path, f"search {C}\n")
        wait_until(lambda: not server.metric("berth_key_file_failed"))
        assert [status(server, key) for key in (B, C, FLAG)] == [401, 200, 200]

        lines = [json.loads(line) for line in server.log.splitlines()]
        names = [line.get("key") for line in lines if line.get("code") == "ok"]
        assert names[:4] == ["search", "billing", "default", "billing"]
        assert "s3cret" not in server.log + server.get("/metrics").text


def test_every_worker_follows_the_file_and_a_new_one_waits_for_a_usable_one(tiny_repo, tmp_path):
    (file := tmp_path / "keys").write_text(f"search {A}")
    env = {"BERTH_API_KEY_FILE": str(file)}
    with running_server("--repo", tiny_repo, "--model=stars", "--workers=2", env=env) as server:
        file.write_text(f"search {B}")
        for worker in workers_of(server):
            with closing(connection_to(server, worker)) as client:
                wait_until(lambda client=client: status(client, B) == 200)
                assert (status(client, A), status(client, None)) == (401, 401)
        server.headers["Authorization"] = f"Bearer {B}"
        assert server.metric('berth_key_requests_total{code="ok",key="search"') == 2

        file.write_text("")
        workers_of(server)[0].kill()
        wait_until(lambda: "started again: --api-key-file has no keys" in server.log)
        server.headers["Connection"] = "close"
        server.get("/health/live")
        assert [status(server, key) for key in (A, B, None)] == [401, 200, 401]


@pytest.mark.parametrize("damage", [lambda file: file.write_text("# none\n"), os.unlink])
def test_an_empty_or_missing_file_keeps_the_keys_and_says_so(tmp_path, caplog, damage):
    (file := tmp_path / "keys").write_text(f"search {A}")
    with closing(Keys(None, file, Metrics())) as keys:
        damage(file)
        wait_until(lambda: "The API keys stay as they were" in caplog.text)
        assert (keys.grant_of(A.encode()), keys.grant_of(b"")) == (Grant("search"), None)


def test_a_file_from_any_editor_is_read(tmp_path):
    text = f"\ufeff# Teams\r\n\r\n search\t{A} \r\nsearch {B}\r\nsearch {B}\rme@example.com  #{C}"
    (file := tmp_path / "keys").write_bytes(text.encode())
    with closing(Keys(None, file, Metrics())) as keys:
        grants = [keys.grant_of(key.encode()) for key in (A, B, f"#{C}", C)]
    assert grants == [Grant("search"), Grant("search"), Grant("me@example.com"), None]


def test_patterns_follow_the_key_in_any_order_and_a_star_is_every_model(tmp_path):
    (file := tmp_path / "keys").write_text(f"a {A} x-* y?\na {B}\ty?  x-*\nb {C} x *")
    first, rotated, other = read_key_file(file).values()
    assert first == rotated == Grant("a", frozenset({"x-*", "y?"}))
    assert (first.is_restricted, other.is_restricted) == (True, False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no keys"),
        (A.encode(), "line 1 .* a name, a space and a key"),
        (f"a {A}\nb={B}".encode(), "line 2 .* a name, a space and a key"),
        (f"a {A} # mine".encode(), "only patterns after its key"),
        *((f"a {A} {bad}".encode(), "only patterns") for bad in ("x,y", "x@1", "org/x", "[xy]", B)),
        (f"a {A} x\na {B}".encode(), "line 2 .* the same patterns"),
        (f"a {A} x\na {A} y".encode(), "line 2 .* the same patterns"),
        (f"a: {A}".encode(), "must start with a name"),
        (f"{A[:-2]} search".encode(), "at least 16"),
        (f"a {A}é".encode(), "ASCII"),
        (f"a {A}\nb {A}".encode(), "line 2 .* another name"),
        (f"a {A}".encode("utf-16"), "not UTF-8"),
        pytest.param(b"#" * 2**20 + f"\na {A}".encode(), "at most 1 MiB", id="large"),
    ],
)
def test_a_fault_is_named_and_no_key_is(tmp_path, content, cause):
    (file := tmp_path / "keys").write_bytes(content)
    with pytest.raises(BerthError, match=cause) as raised:
        read_key_file(file)
    assert "s3cret" not in str(raised.value)


def test_a_pipe_is_refused_since_it_cannot_be_read_again(tmp_path):
    os.mkfifo(tmp_path / "keys")
    with pytest.raises(BerthError, match="regular file"):
        read_key_file(tmp_path / "keys")


@pytest.mark.parametrize(("value", "cause"), [("", "is empty"), (A, "cannot read --api-key-file")])
def test_no_server_starts_without_its_file(tiny_repo, value, cause):
    ports = ["--http-port=0", "--grpc-port=0"]
    outcome = run_berth("serve", "--repo", tiny_repo, *ports, env={"BERTH_API_KEY_FILE": value})
    assert outcome.returncode == 1
    assert cause in outcome.stderr
    assert "s3cret" not in outcome.stderr
