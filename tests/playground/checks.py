"""Awkward texts, and what the page is compared with."""

import json
import os
import subprocess

MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"
AWKWARD = f"👩‍👩‍👧 🚢 The  ferry {MARKUP}\n\nleft 𝒜 the old harbour 🌊 at dawn."


def result_of(server, route, model, inputs, **options):
    reply = server.post(f"/v1/{route}", json={"model": model, "inputs": inputs, **options})
    return reply.raise_for_status().json()["results"][0]


def answer_with(play, route, edit):
    """Edits the server's real replies, for scores that a random model does not give."""

    def fulfill(call):
        response = call.fetch()
        edit((reply := response.json())["results"])
        call.fulfill(response=response, json=reply)

    play.page.route(f"**/v1/{route}", fulfill)


def as_bars(scores, name):
    return [(score[name], f"{score['confidence']:.1%}") for score in scores]


def in_a_shell(command, shell="sh", **variables):
    env = os.environ | {"no_proxy": "*"} | variables
    done = subprocess.run([shell], input=command.encode(), capture_output=True, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def operations_of(server):
    paths = server.get("/openapi.json").raise_for_status().json()["paths"]
    return [(method, path, each) for path, own in paths.items() for method, each in own.items()]


def failed_examples(server):
    """Sends every example that /docs offers as one that works."""
    failed = {}
    for method, path, operation in operations_of(server):
        # A POST that lists no success is one that Berth refuses on purpose.
        if "description" in operation or "200" not in operation["responses"]:
            continue
        named = {parameter["name"]: parameter["example"] for parameter in operation["parameters"]}
        content = operation.get("requestBody", {}).get("content", {})
        body = content.get("application/json", {}).get("example")
        if named or body:
            reply = server.request(method, path.format(**named), json=body)
            failed |= {} if reply.is_success else {path: reply.text}
    return failed
