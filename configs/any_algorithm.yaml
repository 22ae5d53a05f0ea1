# For an algorithm with no file of its own.
# Later entries win, and command-line overrides win over all of them.
defaults:
  - base # the defaults of nemo_rl_lite/config/, and over them the file given with --config
  - _self_
  - size: null
  - precision: null
