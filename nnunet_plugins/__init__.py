"""Trainers and a planner for nnU-Net. This module loads at every interpreter start, so it imports nothing."""
