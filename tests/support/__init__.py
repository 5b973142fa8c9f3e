"""Test doubles and rigs."""
