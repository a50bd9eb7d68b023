# se_e2_a: the cheapest model, for up to about three elements.
model:
  type_map: [O, H]  # your elements
  descriptor:
    type: se_e2_a
    sel: auto  # from the neighbour counts of the training data
    rcut: 6.0
    rcut_smth: 0.5
    neuron: [25, 50, 100]
    axis_neuron: 16
    type_one_side: true  # one net per neighbour type, not per pair
    seed: 1
  fitting_net:
    neuron: [240, 240, 240]
    seed: 1

learning_rate:
  type: cosine
  start_lr: 1e-3
  stop_lr: 1e-6
  warmup_steps: 1000

# Each weight moves from its start to its limit as the learning rate falls: forces first, then energies.
loss:
  start_pref_e: 0.02
  limit_pref_e: 1
  start_pref_f: 1000
  limit_pref_f: 1
  # If the data has virials, these teach the model the pressure:
  # start_pref_v: 0.02
  # limit_pref_v: 1

training:
  training_data:
    systems: [data/train]  # searched for deepmd/npy systems
    batch_size: auto  # as many frames as make up 32 atoms
  validation_data:
    systems: [data/valid]
    numb_btch: 10
  numb_steps: 1000000
  seed: 1
