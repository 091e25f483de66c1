"""The domain ai.onnx.ml: what scikit-learn, XGBoost and LightGBM models are exported to."""

ML = "ai.onnx.ml"
