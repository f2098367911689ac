"""Turning a trained YOLO into its ACLC form by distillation, without labels."""
