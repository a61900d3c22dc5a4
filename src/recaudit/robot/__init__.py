"""The scene, the robot's kinematics and actuators, and the terrain."""
