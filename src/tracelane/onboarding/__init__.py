"""Onboarding: project setup, migration from other tools, and documentation packs."""
