"""The part `requests`: the stage runtime beside Dynamo and Ray Serve, and its features."""
