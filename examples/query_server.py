"""Serves the model that train_textures.py saved, and queries it with NVIDIA's Triton client."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import tritonclient.http as triton

TOLERANCE = 1e-4


def classify(address: str, images: np.ndarray) -> np.ndarray:
    with triton.InferenceServerClient(address) as client:
        (described,) = client.get_model_metadata("textures")["inputs"]
        tensor = triton.InferInput(described["name"], images.shape, "FP32")
        tensor.set_data_from_numpy(images)
        return client.infer("textures", [tensor]).as_numpy("OUTPUT__0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="encoding-server")
    parser.add_argument("model", type=Path)
    parser.add_argument("held_out", type=Path)
    args = parser.parse_args()
    held_out = torch.load(args.held_out, map_location="cpu")
    images, labels, expected = (held_out[key].numpy() for key in ("images", "labels", "logits"))

    # On the CPU, because convolutions on a GPU round to TF32, unlike those that gave `expected`.
    command = [args.server, "--model", f"textures={args.model}", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            greeting = server.stdout.readline().strip()
            if not greeting:
                sys.exit("The server did not start.")
            print(greeting)
            logits = classify(greeting.removeprefix("listening on http://"), images)
        finally:
            server.terminate()

    difference = np.abs(logits - expected).max()
    print(f"Served: {(logits.argmax(1) == labels).sum()} of {len(labels)} held-out crops right")
    print(f"Logits differ from Python's by at most {difference:.2g}")
    if not difference <= TOLERANCE:
        sys.exit("The server and Python DISAGREE.")
    print("The server and Python agree.")


if __name__ == "__main__":
    main()
