"""The parts of examples/generate.py. examples/finetune.py trains the same model."""
