"""Fine-tuning: a thin layer over transformers' Trainer, on serving's ids and evaluate's metrics."""
