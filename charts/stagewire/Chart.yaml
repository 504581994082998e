apiVersion: v2
name: stagewire
description: Runs the stages of a model as pods, and moves tensors between them.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"  # native sidecars, and CEL's fieldPath
keywords: [inference, operator, tensors]
