"""The default SigLIP model on OpenVINO, without PyTorch."""
