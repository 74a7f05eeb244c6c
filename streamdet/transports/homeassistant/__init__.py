"""Detectors and streams as Home Assistant's binary sensors, over MQTT."""
