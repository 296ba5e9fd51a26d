"""The engines that compile and run steps."""
