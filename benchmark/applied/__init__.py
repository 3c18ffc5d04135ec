"""Tasks of the kinds that users bring, written as they would write them. Importing this registers them.

Each module has an environment, and `expert(env, observation)`: the controller that an engineer would use without
learning. Both were fixed before any agent was run on them.
"""

import gymnasium as gym

gym.register("Offloading-v0", "benchmark.applied.offloading:Offloading", max_episode_steps=50)
gym.register("Inventory-v0", "benchmark.applied.inventory:Inventory", max_episode_steps=100)
gym.register("Energy-v0", "benchmark.applied.energy:Energy", max_episode_steps=72)
gym.register("Dispatch-v0", "benchmark.applied.dispatch:Dispatch", max_episode_steps=100)
gym.register("Junction-v0", "benchmark.applied.junction:Junction")
gym.register("LostSales-v0", "benchmark.applied.lost_sales:LostSales", max_episode_steps=200)
gym.register("CrissCross-v0", "benchmark.applied.criss_cross:CrissCross", max_episode_steps=1000)
gym.register("JobShop-v0", "benchmark.applied.job_shop:JobShop")
gym.register("CarPark-v0", "benchmark.applied.car_park:CarPark")
gym.register("Workplace-v0", "benchmark.applied.workplace:Workplace")
gym.register("Press-v0", "benchmark.applied.press:Press")
