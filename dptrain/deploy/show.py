"""The former place of `describe_model`, until the fuzzer has switched."""

from dptrain.formats.stored import describe_model as describe_model
