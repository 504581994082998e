-- The health of a StagePipeline, for resource.customizations.health.stagewire.dev_StagePipeline.
local status = obj.status or {}
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end
local ready, progressing = conditions.Ready, conditions.Progressing
if status.observedGeneration ~= obj.metadata.generation or not (ready and progressing) then
  return {status = "Progressing", message = "The operator has not seen the last edit yet"}
end

local held = {Suspended = true, Paused = true, Canary = true}
local failed = {Stalled = true, InvalidSpec = true, Refused = true}
if held[progressing.reason] then
  return {status = "Suspended", message = progressing.message}
elseif failed[progressing.reason] then
  return {status = "Degraded", message = progressing.message}
elseif progressing.status == "True" then
  return {status = "Progressing", message = progressing.message}
elseif ready.status == "True" then
  return {status = "Healthy", message = ready.message}
end
return {status = ready.reason == "Connecting" and "Progressing" or "Degraded", message = ready.message}
