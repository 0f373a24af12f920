"""Streams audio through the model that `export_audio.py` writes. It needs only ONNX Runtime."""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime

BLOCK = 500  # samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "input", "output"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()

    session, audio = onnxruntime.InferenceSession(arguments.model), np.load(arguments.input)
    state = np.zeros((audio.shape[1], session.get_inputs()[1].shape[1]), dtype=np.float32)
    blocks, start = [], time.perf_counter()
    for first in range(0, len(audio), BLOCK):
        block, state = session.run(None, {"audio": audio[first : first + BLOCK], "state": state})
        blocks.append(block)
    print(f"ONNX Runtime took {time.perf_counter() - start:.2f} s for {len(audio)} samples.")
    np.save(arguments.output, np.concatenate(blocks))


if __name__ == "__main__":
    main()
