#!/bin/sh
# The image's entry point. It runs `berth`, or `berth tei` when it is started as TEI's image is:
# with a flag first, with MODEL_ID and no arguments, or under the name text-embeddings-router.
set -eu

case "${0##*/}:${1-}" in
    text-embeddings-router:*) set -- tei "$@" ;;
    *:--help | *:--version) ;;
    *:-*) set -- tei "$@" ;;
    *:) if [ "${MODEL_ID+set}" ]; then set -- tei --json-output; else set -- serve; fi ;;
esac

if [ "$1" = tei ]; then
    export PORT="${PORT:-80}" HUGGINGFACE_HUB_CACHE="${HUGGINGFACE_HUB_CACHE:-/data}"
    # An export needs scratch space, which a read-only root or another user does not have in /cache.
    for folder in "$HUGGINGFACE_HUB_CACHE/berth" /tmp; do
        if [ ! -w "$HOME" ] && mkdir -p "$folder" 2>/dev/null && [ -w "$folder" ]; then
            export HOME="$folder"
            [ -w "${TMPDIR-}" ] || export TMPDIR="$folder"
        fi
    done
fi
exec berth "$@"
