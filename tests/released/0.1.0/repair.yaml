version: 1
status: 'Read with taps: (4, 6, 7), fc_order: (2, 1, 0), rope_theta: 5000000.0, norm_output: True, acceptance length rises
  from 1.484 to 1.747.'
draft: ./swapped
target: ./target
overrides:
  taps:
  - 4
  - 6
  - 7
  fc_order:
  - 2
  - 1
  - 0
  rope_theta: 5000000.0
  norm_output: true
