"""The examples at the end of each command's `--help`."""

OVERVIEW = """\
  onnx2jax inspect model.onnx
  onnx2jax run model.onnx --input images=photo.npy --save outputs.npz
  onnx2jax check model.onnx --dim batch=8
  onnx2jax run --help
"""
INSPECT = """\
  onnx2jax inspect model.onnx
  onnx2jax inspect model.onnx --dim batch=8 --dim sequence=128 --shapes
  onnx2jax inspect model.onnx --tree
  onnx2jax inspect model.onnx --optimized

It traces the model, but neither compiles nor runs it.
"""
RUN = """\
  onnx2jax run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=8
  onnx2jax run model.onnx --input images=photo.npy --save outputs.npz
"""
CHECK = """\
  onnx2jax check model.onnx --dim batch=8
  onnx2jax check model.onnx --input inputs.npz --rtol 1e-5 --atol 1e-6

On a mismatch, it names the first node that diverges. Real inputs show more than made-up ones.
"""
PROFILE = """\
  onnx2jax profile model.onnx --dim batch=8
  onnx2jax profile model.onnx --trace trace.json   # open it at ui.perfetto.dev
"""
BENCH = """\
  onnx2jax bench model.onnx --dim batch=8
  onnx2jax bench model.onnx --latency-only --rounds 30

It times onnxruntime and OpenVINO too, where they are installed, and compares their outputs.
"""
GENERATE = """\
  onnx2jax generate model.onnx "The capital of France is" --tokenizer tokenizer.json
  onnx2jax generate model.onnx "Once upon" --temperature 0.8 --top-p 0.9 --stop "<|endoftext|>"
"""
EXPORT = """\
  onnx2jax export model.onnx -o model.jax
  onnx2jax export yolo.onnx -o yolo.jax --dim height=320 --dim width=320 --platform cuda

To run the result with JAX alone:
  jax.export.deserialize(bytearray(open("model.jax", "rb").read())).call(x)
"""
