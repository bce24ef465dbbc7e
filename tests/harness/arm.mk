# The two ends of tests/harness/emulator.py.
OUT := build/arm
HEADERS := $(wildcard csrc/*.h csrc/cpu/*.h tests/harness/arm/*.h)
FLAGS := -std=c++17 -Icsrc -Wall -Wextra -Werror -pthread
INCLUDES := $(shell $(PYTHON) -m pybind11 --includes)
OBJECTS := $(patsubst csrc/cpu/%.cpp,$(OUT)/%.o,$(wildcard csrc/cpu/*.cpp))

all: $(OUT)/server $(OUT)/client.so $(OUT)/bindings.checked

$(OUT):
	mkdir -p $@

$(OUT)/%.o: csrc/cpu/%.cpp $(HEADERS) | $(OUT)
	$(ARM_CXX) $(FLAGS) -O3 -ffp-contract=fast -DPK_ISA=neon -DPK_NEON -c $< -o $@

$(OUT)/server: tests/harness/arm/server.cpp $(OBJECTS)
	$(ARM_CXX) $(FLAGS) -static $^ -o $@

$(OUT)/client.so: tests/harness/arm/client.cpp csrc/bindings.cpp csrc/cpu/system.cpp $(HEADERS) | $(OUT)
	$(CXX) $(FLAGS) $(INCLUDES) -Wno-attributes -shared -fPIC $(filter %.cpp,$^) -o $@

# No Python for Arm is at hand to load them.
$(OUT)/bindings.checked: csrc/bindings.cpp $(HEADERS) | $(OUT)
	$(ARM_CXX) $(FLAGS) $(INCLUDES) -fvisibility=hidden -fsyntax-only $<
	touch $@
