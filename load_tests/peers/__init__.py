"""The servers that Berth is compared with, as their users would write them."""

# Switches off the telemetry of ONNX Runtime, the hub's client, OpenVINO and NNCF.
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "CI": "true", "NNCF_CI": "1"}
