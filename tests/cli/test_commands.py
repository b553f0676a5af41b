import inspect
import re
import shlex
import socket
import sys
from pathlib import Path

import psutil
import pytest
import typer

import berth
from berth.cli.app import make_app
from berth.exporter.options import ExportOptions
from tests.support.serving import export_to, run_berth, running_server

FREE_PORTS = {"BERTH_HTTP_PORT": "0", "BERTH_GRPC_PORT": "0"}
COMMANDS = typer.main.get_command(make_app()).commands


def test_export_list_and_remove(tmp_path, checkpoints):
    def run(*arguments):
        outcome = run_berth(*arguments, cwd=tmp_path)
        assert outcome.returncode == 0, outcome.stderr
        return outcome

    exported = run("export", checkpoints["topics"], "--name=mine", "--labels=x,y,z")
    assert "Published mine@1 to model_repo" in exported.stderr
    _, row = run("models").stdout.splitlines()
    assert row.split()[:4] == ["mine", "1", "classification", "fp32"]
    assert "ragged_batch, " in row
    assert row.split()[-2:] == ["transformers", "live"]
    assert run("remove", "mine", "--yes").stdout == "Removed mine@1\n"
    assert "no models" in run("models").stdout


def test_serve_exports_a_source_once(repo, checkpoints):
    for progress in ("Published stars@1", "stars@1 is up to date"):
        with running_server(checkpoints["stars"], "--repo", repo) as server:
            assert progress in server.log
            assert server.post("/v1/regress", json={"inputs": "a"}).json()["version"] == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["export"], "give a SOURCE"),
        (["export", "./missing"], "there is no folder ./missing"),
        (["export", "not/a/model"], "neither a folder nor a hub id"),
        (["export", "owner/model"], "cannot be downloaded"),
        (["export", "a/b", "--max-length=2"], "--max-length: Input should be greater"),
        (["export", "--plan=missing.toml"], "No such file or directory: missing.toml"),
        (["export", "--plan=plan.toml", "--name=a"], "--plan takes name from the plan"),
        (["remove", "missing"], "there is no model missing"),
        (["serve", "--http-port=0"], "Add one with: berth export"),
        (["serve", "--model=a@latest"], "must be a number"),
        (["export", "a/b", "--task=clasification"], "no task 'clasification'"),
        (["export", "a/My Model"], "Give one with --name"),
        (["export", "a/b", "--validate=rows.jsonl"], "need --precision"),
        (["export", "a/b", "--target=tensorrt", "--precision=int8"], "int8 is for CPUs only"),
        (["serve", "a/final", "b/final"], "2 models would be named final"),
        (["serve", "--device=gpu"], "--device must be cpu, cuda or cuda:N"),
        (["serve", "--backend=openvino", "--device=cuda"], "does not take --device cuda"),
        (["serve", "--triton-url=127.0.0.1:1"], "need --backend triton"),
        (["serve", "--api-key="], "--api-key is empty"),
    ],
    ids=str,
)
def test_a_mistake_gets_a_short_message(tmp_path, arguments, words):
    outcome = run_berth(*arguments, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1", **FREE_PORTS})
    assert outcome.returncode == 1
    assert words in outcome.stderr.splitlines()[-1]
    assert len(outcome.stderr.splitlines()) <= 2


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port"])
def test_a_taken_port_is_named(tiny_repo, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcome = run_berth("serve", "--repo", tiny_repo, flag, port, env=FREE_PORTS)
    assert outcome.stderr.startswith(f"Error: cannot listen on 127.0.0.1:{port}")


def test_every_serve_flag_is_a_variable():
    flags = [p for p in COMMANDS["serve"].params if p.name != "sources"]
    assert [flag.envvar for flag in flags] == [f"BERTH_{flag.name.upper()}" for flag in flags]
    assert "port" not in [flag.name for flag in flags]  # Kubernetes sets BERTH_PORT itself.


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_every_flag_and_an_example_that_parses(name):
    command = COMMANDS[name]
    shown = command.get_help(typer.Context(command))
    flags = [p.opts[0] for p in command.params if p.param_type_name == "option"]
    assert sorted(re.findall(r"^  (--[\w-]+)", shown, re.M)) == sorted([*flags, "--help"])
    assert (examples := re.findall(rf"^ +berth {name}(.*)", shown, re.M))
    assert not any(command.make_context(name, shlex.split(each)).args for each in examples)
    ungrouped = shown.partition("\nOptions:")[2].partition("\n\n")[0]
    assert 0 < ungrouped.count("\n  --") <= 12


def test_exports_keywords_are_its_flags_and_the_keys_of_a_plan():
    keywords = inspect.signature(berth.export).parameters
    repeated = {"default": "defaults", "named_prompt": "prompts"}
    assert {repeated.get(p.name, p.name) for p in COMMANDS["export"].params} == {*keywords, "plan"}
    keys = {field.alias.replace("-", "_") for field in ExportOptions.model_fields.values()}
    assert keys == keywords.keys() - {"repo", "if_changed"}
    assert str(keywords["max_length"]) == "max_length: int | None = None"
    with pytest.raises(TypeError, match="unexpected keyword argument 'validation_file'"):
        berth.export("a/b", validation_file="rows.jsonl")


def test_a_type_checker_sees_exports_keywords(tmp_path):
    calls = [
        'export(source=Path("a"), labels=("x",), validate=Path("b"), if_changed=True).upper()',
        'export("a", precision="int4")',
        'export("a", max_lenght=8)',
    ]
    program = "\n".join(["from pathlib import Path; from berth import export", *calls])
    env = {"MYPYPATH": str(Path(berth.__file__).parents[1])}
    # Reading these would take most of the time.
    skipped = "[mypy]\n[mypy-torch.*,transformers.*,huggingface_hub.*]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(skipped)
    flags = ["--follow-imports=silent", "-c", program]
    outcome = run_berth(*flags, command=[sys.executable, "-m", "mypy"], env=env, cwd=tmp_path)
    errors = re.findall(r":(\d+): error: .*\[(.*)\]", outcome.stdout)
    assert errors == [("3", "arg-type"), ("4", "call-arg")]


def test_an_empty_key_variable_does_not_leave_the_server_open(tiny_repo):
    outcome = run_berth("serve", "--repo", tiny_repo, env={"BERTH_API_KEY": "", **FREE_PORTS})
    assert "--api-key is empty" in outcome.stderr


def test_serve_never_replaces_a_model_by_a_default_export(repo, checkpoints):
    export_to(repo, checkpoints["topics"], labels="x,y,z")
    export_to(repo, checkpoints["score"])
    for source, name in ((checkpoints["topics"], "topics"), ("score", "score")):
        outcome = run_berth("serve", source, "--repo", repo, env=FREE_PORTS)
        assert outcome.stderr.endswith(f"berth serve --model {name}\n")


@pytest.mark.skipif(sys.platform != "linux", reason="a setting of glibc")
@pytest.mark.parametrize(
    ("given", "expected"), [("", "hugetlb=1"), ("glibc.malloc.hugetlb=0", "hugetlb=0")]
)
def test_a_server_asks_for_huge_pages_unless_told_otherwise(tiny_repo, given, expected):
    with running_server(
        "--repo", tiny_repo, "--model=score", env={"GLIBC_TUNABLES": given}
    ) as server:
        assert psutil.Process(server.process.pid).environ()["GLIBC_TUNABLES"].endswith(expected)
