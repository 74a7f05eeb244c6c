"""What operators decide about episodes and streams. See docs/console.md."""
