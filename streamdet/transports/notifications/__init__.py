"""Events in the forms that people read: Apprise notifications and Alertmanager alerts."""
