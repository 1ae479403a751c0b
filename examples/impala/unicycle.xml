<!-- A rider on one driven wheel, who must lean to speed up and must not lean too far. -->
<mujoco model="unicycle">
  <option timestep="0.004" integrator="implicitfast"/>
  <worldbody>
    <geom name="road" type="plane" size="50 2 0.1"/>
    <body name="rider" pos="0 0 1.2">
      <joint name="distance" type="slide" axis="1 0 0"/>
      <joint name="height" type="slide" axis="0 0 1" ref="1.2"/>
      <joint name="lean" type="hinge" axis="0 1 0"/>
      <geom type="capsule" size="0.08 0.35" mass="8"/>
      <body name="wheel" pos="0 0 -0.8">
        <!-- The damping holds the wheel to 6 rad/s, so its angle stays below 100 for 16 s. -->
        <joint name="axle" type="hinge" axis="0 1 0" damping="5" armature="0.05"/>
        <geom type="sphere" size="0.4" mass="2" friction="1.5"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="axle" gear="30" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
